"""What the chart renders. This needs helm, and no cluster."""

import json
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

import pinfold
from pinfold.cli.serve import serve
from pinfold.service import settings
from tests.rigs.kubernetes import programs

CHART = Path(__file__).parents[2] / "deploy/chart"
NEEDED = {"image": {"repository": "registry.example/pinfold"}, "database": {"secret": "records"}}
EVERYTHING = yaml.safe_load(Path(__file__).with_name("everything.yaml").read_text())


def helm(verb, *arguments, values):
    command = [programs.helm(), verb, *arguments, CHART, "--values=-", "--kube-version=1.34.0"]
    return subprocess.run(command, input=yaml.safe_dump(values), capture_output=True, text=True)


def render(values=None, release="pinfold"):
    """The objects, by kind and name."""
    done = helm("template", release, "--namespace=team", values=NEEDED | (values or {}))
    assert done.returncode == 0, done.stderr
    objects = [found for found in yaml.safe_load_all(done.stdout) if found]
    named = {f"{found['kind']}/{found['metadata']['name']}": found for found in objects}
    assert len(named) == len(objects)
    return named


@pytest.fixture(scope="module")
def plain():
    return render()


@pytest.fixture(scope="module")
def full():
    return render(EVERYTHING)


def template(objects, role):
    kind = {"api": "Deployment", "node": "StatefulSet"}[role]
    return objects[f"{kind}/pinfold-{role}"]["spec"]["template"]


def container(objects, role):
    (only,) = template(objects, role)["spec"]["containers"]
    return only


def flags(objects, role):
    return dict(argument.split("=") for argument in container(objects, role)["args"][1:])


def settings_text(objects):
    return objects["ConfigMap/pinfold-settings"]["data"]["server.toml"]


@pytest.mark.parametrize("values", [NEEDED, EVERYTHING], ids=["plain", "everything"])
def test_helm_finds_nothing_to_lint(values):
    done = helm("lint", "--strict", values=values)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_default_image_is_this_release(plain):
    for role in ("api", "node"):
        assert container(plain, role)["image"] == f"registry.example/pinfold:{pinfold.__version__}"


def test_only_node_pods_are_privileged_and_they_share_nothing_of_the_machine(plain):
    for pod in (template(plain, "api")["spec"], plain["Pod/pinfold-test"]["spec"]):
        assert pod["securityContext"]["runAsNonRoot"]
        assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        assert pod["containers"][0]["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }
    assert container(plain, "node")["securityContext"]["privileged"]
    for word in ("hostPath", "hostNetwork", "hostPID", "hostIPC", "hostPort"):
        assert word not in json.dumps(plain)


def test_the_only_right_is_the_replicas_listing_of_endpoint_slices(full):
    rights = {name: found for name, found in full.items() if "Role" in found["kind"]}
    assert rights.keys() == {"Role/pinfold-api", "RoleBinding/pinfold-api"}
    assert rights["Role/pinfold-api"]["rules"] == [
        {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list"]}
    ]
    account = template(full, "api")["spec"]["serviceAccountName"]
    assert rights["RoleBinding/pinfold-api"]["subjects"] == [
        {"kind": "ServiceAccount", "name": account, "namespace": "team"}
    ]
    node = template(full, "node")["spec"]
    assert node["serviceAccountName"] != account
    assert node["automountServiceAccountToken"] is False


def test_each_selector_picks_the_pods_of_one_role(full):
    pods = {role: template(full, role)["metadata"]["labels"] for role in ("api", "node")}
    pods["test"] = full["Pod/pinfold-test"]["metadata"]["labels"]

    def picks(selector):
        wanted = selector.get("matchLabels", selector).items()
        return [role for role, labels in pods.items() if wanted <= labels.items()]

    selectors = {name: found.get("spec", {}).get("selector") for name, found in full.items()}
    assert {name: picks(selector) for name, selector in selectors.items() if selector} == {
        "Service/pinfold": ["api"],
        "Deployment/pinfold-api": ["api"],
        "PodDisruptionBudget/pinfold-api": ["api"],
        "Service/pinfold-node": ["node"],
        "StatefulSet/pinfold-node": ["node"],
        "PodDisruptionBudget/pinfold-node": ["node"],
    }
    policy = full["NetworkPolicy/pinfold-node"]["spec"]
    (peer,) = [rule for rule in policy["ingress"] if rule["ports"] == [{"port": 8443}]]
    assert picks(policy["podSelector"]) == ["node"]
    assert [picks(source["podSelector"]) for source in peer["from"]] == [["api"]]


@pytest.mark.parametrize("role", ["api", "node"])
def test_the_server_has_every_flag_and_time_to_drain(full, role):
    given = flags(full, role)
    assert given.keys() <= {name for option in serve.params for name in option.opts}
    assert int(given["--drain-seconds"]) == EVERYTHING[role]["drainSeconds"]
    grace = template(full, role)["spec"]["terminationGracePeriodSeconds"]
    assert grace >= EVERYTHING[role]["drainSeconds"] + 15
    ports = {port["name"]: port["containerPort"] for port in container(full, role)["ports"]}
    for kind, path in (("startup", "/health"), ("liveness", "/health"), ("readiness", "/ready")):
        probe = container(full, role)[f"{kind}Probe"]["httpGet"]
        assert (probe["path"], ports[probe["port"]]) == (path, int(given["--port"]))


def test_replicas_look_for_nodes_behind_the_headless_service(plain):
    service = plain[f"Service/{flags(plain, 'api')['--node-service']}"]["spec"]
    assert service["clusterIP"] == "None"
    assert service["ports"] == [
        {"name": "peer", "port": int(flags(plain, "node")["--peer-port"]), "targetPort": "peer"}
    ]


def test_the_server_reads_the_settings_as_they_were_given(full, tmp_path):
    (file := tmp_path / "server.toml").write_text(settings_text(full))
    read = settings.load(str(file), {"role": "node", "database": "postgresql://u@records/db"})
    given = EVERYTHING["settings"]
    assert (read.max_sandboxes, read.keep_ended) == (2000, 86400000)
    assert read.pools["python"].env == given["pools"]["python"]["env"]
    assert read.pools["python"].allow == []
    assert (read.tenant("research").max_cpus, read.tenant("default").max_sandboxes) == (1.5, 10)

    node = container(full, "node")
    mounts = {mount["mountPath"]: mount for mount in node["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in template(full, "node")["spec"]["volumes"]}
    shared = [read.shared_volumes["models"], read.tenant("research").shared_volumes["datasets"]]
    assert [mounts[path]["readOnly"] for path in shared] == [True, False]
    claims = [volumes[mounts[path]["name"]]["persistentVolumeClaim"] for path in shared]
    assert claims == [{"claimName": "nfs-models"}, {"claimName": "nfs-datasets"}]
    assert "datasets" not in read.shared_volumes

    owners = [read, read.tenant("research"), read.tenant("7")]
    files = [Path(owner.api_key_file) for owner in owners]
    assert [file.name for file in files] == ["default", "research", "7"]
    (folder,) = {str(file.parent) for file in files}
    secret = volumes[mounts[folder]["name"]]["secret"]
    assert secret["secretName"] == EVERYTHING["apiKeys"]["secret"]


@pytest.mark.parametrize("role", ["api", "node"])
def test_a_running_pod_gets_the_key_of_a_new_tenant(plain, role):
    # Its volumes cannot change, and a server that restarts without the key never comes back.
    more = render({"settings": {"tenants": {"research": {}}}})
    assert template(more, role)["spec"] == template(plain, role)["spec"]
    assert '"key": "default"' not in json.dumps(template(plain, role)["spec"]["volumes"])


@pytest.mark.parametrize(
    ("ingress", "url"),
    [
        ({}, "http://127.0.0.1:8080"),
        ({"enabled": True, "host": "a.example"}, "http://a.example"),
        ({"enabled": True, "host": "a.example", "tlsSecret": "tls"}, "https://a.example"),
    ],
)
def test_the_notes_set_up_pinfolds_own_client(ingress, url):
    command = [programs.helm(), "install", "pinfold", CHART, "--dry-run=client", "--values=-"]
    values = yaml.safe_dump(NEEDED | {"ingress": ingress})
    done = subprocess.run(command, input=values, capture_output=True, text=True)
    assert f"export PINFOLD_URL={url}\n" in done.stdout, done.stderr
    assert "export PINFOLD_API_KEY=$(kubectl get secret" in done.stdout


@pytest.mark.parametrize(
    ("section", "model", "the_charts_own"),
    [
        (
            "settings",
            settings.ServerSettings,
            "host port role database node_name node_service nodes peer_port drain_seconds "
            "api_keys api_key_file tls_cert tls_key shared_volumes",
        ),
        ("tenant", settings.Tenant, "api_keys api_key_file shared_volumes"),
        ("pool", settings.PoolSettings, ""),
    ],
)
def test_the_values_schema_has_every_setting_of_the_server(section, model, the_charts_own):
    schema = json.loads((CHART / "values.schema.json").read_text())
    offered = schema["definitions"][section]["properties"].keys()
    assert offered == model.model_fields.keys() - set(the_charts_own.split())


def test_keys_are_made_only_if_no_secret_is_named(plain, full):
    again = render({"settings": {"tenants": {"research": {}}}})["Secret/pinfold-keys"]["data"]
    keys = [plain["Secret/pinfold-keys"]["data"]["default"], again["default"], again["research"]]
    assert len(set(keys)) == 3
    assert [name for name in full if name.startswith("Secret/")] == []


def test_an_upgrade_restarts_only_the_pods_that_it_changes(plain):
    def changed(values):
        new = render(values)
        return [role for role in ("api", "node") if template(new, role) != template(plain, role)]

    assert changed({"api": {"drainSeconds": 5}, "node": {"replicas": 9}}) == ["api"]
    assert changed({"settings": {"max_sandboxes": 5}}) == ["api", "node"]


def test_the_optional_objects_come_only_when_asked_for(plain, full):
    assert full.keys() - plain.keys() == {
        "Ingress/pinfold-api",
        "HorizontalPodAutoscaler/pinfold-api",
        "HorizontalPodAutoscaler/pinfold-node",
    }
    for role in ("api", "node"):
        target = full[f"HorizontalPodAutoscaler/pinfold-{role}"]["spec"]["scaleTargetRef"]
        name = f"{target['kind']}/{target['name']}"
        assert (plain[name]["spec"]["replicas"], "replicas" in full[name]["spec"]) == (2, False)
    ingress = full["Ingress/pinfold-api"]["spec"]
    hosts = ["sandboxes.example", "*.apps.example"]
    assert [rule["host"] for rule in ingress["rules"]] == ingress["tls"][0]["hosts"] == hosts
    bare = render({"networkPolicy": {"enabled": False}, "api": {"maxUnavailable": None}})
    gone = {"NetworkPolicy/pinfold-node", "PodDisruptionBudget/pinfold-api"}
    assert plain.keys() - bare.keys() == gone


def test_a_budget_of_none_and_an_empty_storage_class_are_kept(plain):
    strict = render({"node": {"maxUnavailable": 0, "storage": {"className": ""}}})
    assert strict["PodDisruptionBudget/pinfold-node"]["spec"]["maxUnavailable"] == 0
    claims = [
        o["StatefulSet/pinfold-node"]["spec"]["volumeClaimTemplates"] for o in (plain, strict)
    ]
    assert [claim["spec"].get("storageClassName") for (claim,) in claims] == [None, ""]


@pytest.mark.parametrize("release", ["7", "a.b", "x" * 53])
def test_any_release_name_gives_names_that_kubernetes_takes(release):
    for found in render(release=release).values():
        name = found["metadata"]["name"]
        assert name[0].isalpha() and "." not in name
        assert len(name) <= (52 if found["kind"] == "StatefulSet" else 63)
        assert found["metadata"]["labels"]["app.kubernetes.io/instance"] == release


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"image": {}}, "image.repository"),
        ({"database": {}}, "database.secret"),
        ({"image": {"repository": "registry.example/pinfold:1"}}, "repository"),
        ({"replicas": 3}, "replicas"),
        ({"node": {"storage": {"class": "fast"}}}, "class"),
        ({"database": {"secret": "records", "url": "postgresql://"}}, "url"),
        ({"settings": {"api_keys": ["key"]}}, "api_keys"),
        ({"settings": {"tenants": {"../x": {}}}}, "../x"),
        ({"settings": {"tenants": {"a": {"max_sandbox": 1}}}}, "max_sandbox"),
        ({"settings": {"pools": {"p": {"size": 1, "tenant": "nobody"}}}}, "nobody"),
        ({"api": {"replicas": -1}}, "replicas"),
        ({"api": {"autoscaling": {"enabled": True, "minReplicas": 11}}}, "minReplicas"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"sharedClaims": {"data": {"claimName": "c", "tenant": "nobody"}}}, "nobody"),
    ],
)
def test_values_that_cannot_be_honoured_are_refused_by_name(values, said):
    done = helm("template", values=NEEDED | values)
    assert (done.returncode, said in done.stderr) == (1, True), done.stderr


def test_with_no_settings_the_file_names_only_the_keys(plain):
    assert tomllib.loads(settings_text(plain)) == {"api_key_file": "/run/pinfold/keys/default"}
