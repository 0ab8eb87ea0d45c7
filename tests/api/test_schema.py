import pytest
from pydantic import ValidationError

from pinfold.api.opensandbox import convert, schema

PLAIN = {"image": {"uri": "alpine"}, "entrypoint": ["sh"], "resourceLimits": {"cpu": "250m"}}
POOL = {"extensions": {"poolRef": "warm"}}
VAULT = {"credentialProxy": {"enabled": True}}
OSS = {"bucket": "logs", "endpoint": "s3.test", "accessKeyId": "i", "accessKeySecret": "s"}
DISK = {"name": "d", "mountPath": "/d"}


def wire(model):
    return model.model_dump(by_alias=True, exclude_none=True)


@pytest.mark.parametrize(
    "body",
    [
        PLAIN | {"timeout": 30 * 86400, "secureAccess": True, "volumes": []},
        PLAIN | {"platform": {"os": "linux", "arch": "arm64"}},
        PLAIN | VAULT | {"networkPolicy": {"defaultAction": "allow", "egress": []}},
        PLAIN
        | {"volumes": [DISK | {"host": {"path": "E:\\in"}, "readOnly": True, "subPath": "a"}]},
        {"snapshotId": "s", "resourceLimits": {}},
        {"snapshotId": "s", "resourceLimits": {}, "entrypoint": ["sh"]},
        {"templateId": "t", "timeout": 60},
        POOL | {"env": {"A": "b"}, "metadata": {"a": "b"}, "timeout": 90},
    ],
)
def test_a_valid_request_reads_back_as_it_was_sent(body):
    assert wire(schema.CreateSandboxRequest.model_validate(body)) == {"secureAccess": False} | body


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"resourceLimits": {}}, "exactly one"),
        (PLAIN | {"snapshotId": "s"}, "exactly one"),
        ({"extensions": {"poolRef": "  "}}, "exactly one"),
        (PLAIN | {"entrypoint": None}, "requires entrypoint"),
        (PLAIN | {"resourceLimits": None}, "resourceLimits is required"),
        (PLAIN | {"timeout": 0}, "greater than or equal to 60"),
        (PLAIN | VAULT, "credentialProxy.enabled requires networkPolicy"),
        (POOL | VAULT, "credentialProxy.enabled cannot be used together with poolRef"),
        (POOL | {"snapshotId": "s"}, "snapshotId cannot be used together with poolRef"),
        ({"templateId": "t"}, "requires timeout"),
        ({"templateId": "t", "timeout": 60, "env": {"A": "b"}}, "env cannot"),
        (PLAIN | {"volumes": [DISK]}, "one backend"),
        (PLAIN | {"volumes": [DISK | {"host": {"path": "/"}, "ossfs": OSS}]}, "one backend"),
        (PLAIN | {"volumes": [DISK | {"host": {}}]}, "host.path"),
        (PLAIN | {"volumes": [DISK | {"pvc": {}}]}, "pvc.claimName"),
        (
            PLAIN | {"volumes": [DISK | {"ossfs": {"bucket": "logs", "endpoint": "e"}}]},
            "accessKeyId",
        ),
        (PLAIN | {"metadata": {"a": "\ud800"}}, "metadata"),
    ],
)
def test_an_invalid_request_is_refused_by_name(body, said):
    with pytest.raises(ValidationError, match=said):
        schema.CreateSandboxRequest.model_validate(body)


def test_blank_sources_count_as_absent():
    restore = schema.CreateSandboxRequest.model_validate(
        PLAIN | {"image": {"uri": " "}, "snapshotId": "s"}
    )
    pooled = schema.CreateSandboxRequest.model_validate(POOL | {"snapshotId": "\t"})
    assert (restore.image, restore.timeout, pooled.snapshot_id, pooled.volumes) == (None,) * 4


def test_models_take_either_spelling_and_fill_in_the_defaults():
    claim = {"claimName": "c", "createIfNotExists": True, "deleteOnSandboxTermination": False}
    hints = {"storageClass": "fast", "storage": "2Gi", "accessModes": ["ReadOnlyMany"]}
    volume = schema.Volume(name="d", mount_path="/d", pvc=schema.PVC(claim_name="c"))
    assert wire(volume) == DISK | {"pvc": claim, "readOnly": False}
    assert wire(schema.PVC(claim_name="c", **hints)) == claim | hints
    assert wire(schema.OSSFS(**OSS)) == OSS | {"version": "2.0"}
    listing = schema.ListSnapshotsRequest(filter={"sandboxId": "b"}, pagination={"pageSize": 7})
    assert (listing.filter.sandbox_id, listing.pagination.page_size) == ("b", 7)
    status = schema.SnapshotStatus(state="Ready")
    taken = schema.Snapshot(id="s", sandboxId="b", status=status, createdAt="2026-01-02T03:04:05Z")
    assert wire(taken) == {
        "id": "s",
        "sandboxId": "b",
        "status": {"state": "Ready"},
        "createdAt": taken.created_at,
    }


def test_only_an_empty_policy_is_open():
    assert convert.egress(schema.NetworkPolicy()) is None
    assert convert.egress(schema.NetworkPolicy(egress=[])).default == "deny"
