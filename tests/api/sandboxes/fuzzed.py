"""Schemathesis, on every route that leads into a sandbox."""

import re

import pytest
import schemathesis
from hypothesis import given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.generation import GenerationMode

OURS = re.compile(r"/(proxy|pinfold|networkpolicy|endpoints)\b")
# These never end, would fill the machine, start kernels, and end the sandbox.
LEFT_OUT = re.compile(r"/metrics/watch|/fork|/code|/kill$")


@pytest.mark.parametrize("mode", [GenerationMode.POSITIVE, GenerationMode.NEGATIVE])
def test_no_request_makes_the_server_fail(server, mode):
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    # Commands run where there is no network, and the policy changes where nothing runs.
    closed = {"image": {"uri": "test-busybox"}, "networkPolicy": {"defaultAction": "deny"}}
    working, idle = (server.create(**closed, credentialProxy={"enabled": True}) for _ in range(2))
    operations = [
        operation
        for operation in (found.ok() for found in schema.get_all_operations())
        if OURS.search(operation.path) and not LEFT_OUT.search(operation.path)
    ]
    assert len(operations) > 40
    for operation in operations:
        _fuzz(server, operation, mode, idle if "policy" in operation.path else working)
    for id in (working, idle):
        assert server.http.delete(f"/v1/sandboxes/{id}").is_success


def _fuzz(server, operation, mode, id):
    @settings(max_examples=8)
    @given(operation.as_strategy(mode))
    def send(case):
        case.path_parameters["sandbox_id"] = id
        reply = case.call(base_url=server.url, headers={"OPEN-SANDBOX-API-KEY": server.key})
        case.validate_response(reply, checks=[not_a_server_error])

    if mode == GenerationMode.POSITIVE or operation.body or operation.query:
        send()
