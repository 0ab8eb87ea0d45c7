"""Schemathesis against the lifecycle routes of the server's own OpenAPI document."""

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.rigs.server import KEY_HEADER, serving

TAGS = ["Sandboxes", "Snapshots", "Templates", "Pools", "Diagnostics"]


def stay_local(value):
    """No made-up name may send the server to a registry or a bucket."""
    if isinstance(value, list):
        return list(map(stay_local, value))
    if not isinstance(value, dict):
        return value
    return {
        key: "host" if key in ("uri", "image") and isinstance(part, str) else stay_local(part)
        for key, part in value.items()
        if key != "ossfs"
    }


def fuzz(server, schema, examples):
    """Gives the statuses that were answered."""
    statuses = set()
    for operation in (each.ok() for each in schema.get_all_operations()):
        id = server.create() if "{sandbox" in operation.path else None
        modes = schemathesis.GenerationMode
        cases = operation.as_strategy() | operation.as_strategy(generation_mode=modes.NEGATIVE)

        @settings(max_examples=examples, phases=[Phase.generate])
        @given(case=cases)
        def attempt(case):
            case.body = stay_local(case.body)
            for name in case.path_parameters.keys() & {"sandbox_id", "sandboxId"}:
                case.path_parameters[name] = id  # noqa: B023
            base = server.url + ("" if case.path.startswith("/v1") else "/v1")
            answer = case.call(base_url=base, headers={KEY_HEADER: server.key})
            statuses.add(answer.status_code)
            case.validate_response(answer, checks=[not_a_server_error, response_schema_conformance])

        attempt()
        for kind, key in (("pools", "name"), ("sandboxes", "id")):
            for item in server.http.get(f"/v1/{kind}").json()["items"]:
                server.http.delete(f"/v1/{kind}/{item[key]}")
    return statuses


@pytest.mark.filterwarnings("ignore")
def test_no_request_gets_a_500_or_an_answer_outside_the_schema(tmp_path):
    with serving(tmp_path, "--max-sandboxes", "4", env={"NO_PROXY": "*"}) as server:
        schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
        assert {200, 202, 204, 400, 404} <= fuzz(server, schema.include(tag=TAGS), 8)
        assert "traceback" not in server.log()
