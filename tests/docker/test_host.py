"""`pinfold docker`. The lane compares it with Docker; these are the things that are its own."""

import base64
import json
import os
import socket
import stat
import tarfile
import urllib.request
from pathlib import Path

import pytest

from pinfold.api.docker.http import MAX_JSON
from tests.cli.rig import write
from tests.docker.rig import on_host, tar_of
from tests.rigs.named import end_daemons
from tests.rigs.registry import PASSWORD, USER, real_registry
from tests.support import eventually, need_program


@pytest.fixture
def docker(user):
    with on_host(user) as client:
        yield client


def test_a_command_gets_a_private_socket_and_its_containers_outlive_it(user):
    with on_host(user) as docker:
        assert stat.S_IMODE(os.stat(docker.path).st_mode) == 0o600
        assert (
            "already serves" in user.pinfold("docker", "--socket", docker.path, status=125).stderr
        )
        docker.start(name="web")
    assert not os.path.exists(docker.path)
    assert user.pinfold("exec", "web", "--", "pwd").stdout == "/\n"
    script = 'curl -s --unix-socket "${DOCKER_HOST#unix://}" d/v1.32/containers/json; exit 7'
    done = user.pinfold("docker", "--", "sh", "-c", script, status=7)
    assert [each["Names"] for each in json.loads(done.stdout)] == [["/web"]]


REFUSED = {
    "Privileged": True,
    "Devices": [{"PathOnHost": "/dev/kvm"}],
    "PidMode": "host",
    "IpcMode": "host",
    "NetworkMode": "host",
    "UsernsMode": "host",
    "CapAdd": ["SYS_MODULE"],
    "SecurityOpt": ["seccomp=unconfined"],
    "CpuShares": 2,
    "Memory": "1g",
    "Binds": ["/tmp:/x:shared"],
    "Tmpfs": {"/x": "suid"},
    "ExtraHosts": ["host.docker.internal:host-gateway"],
    "PortBindings": {"80/tcp": [{"HostPort": "99999"}]},
    "LogConfig": {"Type": "syslog"},
    "NeverHeardOf": 1,
}


def test_a_field_is_refused_by_name_but_for_its_zero_value(docker):
    volumes = docker("GET /volumes")
    for name, value in REFUSED.items():
        assert name in docker.create(status=400, **{"Binds": ["vol:/v"], name: value})
    for target in ("/proc/sys", "/dev/.pinfold/lib", "/dev", "/", "relative"):
        docker.create(status=400, Binds=[f"vol:{target}"])
    assert "'nonsense'" in docker("GET /volumes", status=400, filters={"nonsense": []})["message"]
    assert "remote" in docker("POST /build", status=400, remote="http://example.test")["message"]
    docker("POST /containers/create", b" " * (MAX_JSON + 1), 413)
    docker("POST /containers/create", b"[" * 100_000, 400)
    assert docker("GET /containers/json", all=1) == [] and docker("GET /volumes") == volumes
    zeros = {name: type(value)() for name, value in REFUSED.items()} | {"Memory": 0}
    assert docker.run("echo $A", config={"env": ["A=1"]}, **zeros) == "1\n"


def test_limits_are_imposed_even_on_a_container_that_was_made_without(user):
    script = "cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max 2>/dev/null"
    with on_host(user) as lax, on_host(user, "--pids", 50) as strict:
        id = lax.create(PidsLimit=500)
        strict(f"POST /containers/{id}/start")
        assert strict.exec(id, script) == "50\n" and strict.run(script, PidsLimit=40) == "40\n"
        body = {"Image": "base", "Cmd": ["true"], "HostConfig": {"PidsLimit": 99}}
        assert "pids is 50" in strict("POST /containers/create", body)["Warnings"][0]


def test_sys_admin_lets_it_make_namespaces(docker):
    script = "unshare -Urm true 2>/dev/null && echo can || echo cannot"
    assert [docker.run(script), docker.run(script, CapAdd=["SYS_ADMIN"])] == ["cannot\n", "can\n"]


def test_a_port_is_published_and_a_taken_one_fails_the_start(docker, user):
    binding = {"80/tcp": [{"HostIp": "127.0.0.1", "HostPort": ""}]}
    id = docker.start("httpd -h /etc; echo up >/up; sleep 999", PortBindings=binding)
    eventually(lambda: docker.exec(id, "cat /up") == "up\n")
    (at,) = docker(f"GET /containers/{id}/json")["NetworkSettings"]["Ports"]["80/tcp"]
    with urllib.request.urlopen(f"http://127.0.0.1:{at['HostPort']}/passwd") as page:
        assert page.read(4) == b"root"
    other = docker.create(PortBindings={"80/tcp": [at]})
    assert "allocated" in docker(f"POST /containers/{other}/start", status=500)["message"]
    assert docker.state(other)["Status"] == "created"
    listed = user.pinfold("ps").stdout
    assert f" {at['HostPort']}:80 " in listed and "sha256:" not in listed
    docker(f"POST /containers/{id}/kill")
    eventually(lambda: ":80 " not in user.pinfold("ps", "--all").stdout)


def test_the_log_is_bounded_and_a_client_that_does_not_read_cannot_hold_up_a_stop(docker):
    limit = {"Config": {"max-size": "1m"}}
    assert 1000 < len(docker.run("seq 500000", LogConfig=limit)) <= 1 << 20
    with docker.connect() as stalled:
        id = docker.create("yes")
        stalled.sendall(f"POST /containers/{id}/attach?stream=1&stdout=1 HTTP/1.0\r\n\r\n".encode())
        stalled.recv(1)
        docker(f"POST /containers/{id}/start")
        stalled.recv(1000, socket.MSG_WAITALL)
        docker(f"DELETE /containers/{id}", force=1)
    docker(f"GET /containers/{id}/json", status=404)


def test_a_bind_never_shows_pinfolds_state_and_dockers_socket_means_this_one(docker):
    state = os.environ["PINFOLD_HOME"]
    above, name = os.path.split(state)
    assert docker.run(f"ls -A /above/{name}; echo end", Binds=[f"{above}:/above:ro"]) == "end\n"
    docker(f"POST /containers/{docker.create(Binds=[f'{state}/images:/x'])}/start", status=400)
    inode = docker.run("stat -c %i /s", Binds=["/var/run/docker.sock:/s"])
    assert int(inode) == os.stat(docker.path).st_ino


def test_a_context_makes_and_reads_nothing_outside_itself(docker, tmp_path):
    canary = write(tmp_path / "outside/canary", "FROM base\nLABEL read=yes\n")
    link, hard = ("way", tarfile.SYMTYPE, str(canary.parent)), tarfile.LNKTYPE
    dockerfile = ("Dockerfile", "FROM base\nCOPY . /\n")
    for members in (
        [link, ("way/made", "x")],
        [link, ("copy", hard, "way/canary")],
        [("../" * 20 + f"{canary.parent}/made", "x")],
        [("copy", hard, "../" * 20 + str(canary))],
    ):
        docker("POST /build", tar_of(dockerfile, *members), 400)
    docker("POST /build", tar_of(link), 400, dockerfile="way/canary")
    docker("POST /build", tar_of(("Dockerfile", tarfile.SYMTYPE, str(canary))), 400)
    assert os.listdir(canary.parent) == ["canary"] and canary.stat().st_nlink == 1


def test_an_error_has_dockers_words_in_a_build_too(docker):
    context = tar_of(("Dockerfile", f"FROM {(absent := 'sha256:' + 'f' * 64)}"))
    assert docker("POST /build", context, 404, q=1)["message"] == f"No such image: {absent}"


def test_pinfold_start_gives_the_reason_that_dockers_client_gets(docker, user):
    network = docker("POST /networks/create", {"Name": "gone"})["Id"]
    docker.create(name="web", NetworkMode="gone")
    docker("DELETE /networks/gone")
    reason = docker("POST /containers/web/start", status=404)["message"]
    assert reason == f"network {network} not found"
    assert user.pinfold("start", "web", status=125).stderr == f"pinfold: {reason}\n"


def test_a_health_check_runs_for_as_long_as_its_container(docker):
    check = {"Test": ["CMD-SHELL", "test -e /ready"], "Interval": 20_000_000, "Retries": 1}
    id = docker.start(config={"Healthcheck": check})
    eventually(lambda: docker.state(id)["Health"]["Status"] == "unhealthy")
    docker.exec(id, "touch /ready")
    eventually(lambda: docker.state(id)["Health"]["Status"] == "healthy")
    docker(f"POST /containers/{id}/kill")
    assert docker.state(id)["Health"]["Status"] == "unhealthy"


def test_push_pull_and_login_use_the_clients_login_and_no_other(docker, user, tmp_path):
    with real_registry(tmp_path) as registry:
        registry.log_in(write(Path(user.env["HOME"], ".docker/config.json"), "").parent)
        login = {"username": USER, "password": PASSWORD, "serveraddress": registry.host}
        header = {"X-Registry-Auth": base64.urlsafe_b64encode(json.dumps(login).encode())}
        docker("POST /auth", login)
        docker("POST /auth", login | {"password": "wrong"}, 401)
        docker("POST /images/base/tag", repo=(name := f"{registry.host}/app"), tag="1")
        assert "error" in docker(f"POST /images/{name}/push", tag="1")
        assert "Digest" in docker(f"POST /images/{name}/push", headers=header, tag="1")["aux"]
        assert user.pinfold("image", "push", f"{name}:1").stdout.startswith("sha256:")
        assert len(user.pinfold("image", "pull", f"{name}:1", f"{name}:1").stdout.split()) == 2
        docker(f"DELETE /images/{name}:1")
        docker("POST /images/create", status=401, fromImage=name, tag="1")
        said = docker("POST /images/create", headers=header, fromImage=name, tag="1")
        assert "newer image" in said["status"]
        assert docker.run("echo ran", config={"Image": f"{name}:1"}) == "ran\n"


def test_after_the_daemon_has_ended_restart_policies_and_auto_remove_apply(user):
    with on_host(user) as docker:
        always = {"RestartPolicy": {"Name": "unless-stopped"}}
        kept, halted = docker.start(**always), docker.start(**always)
        plain, gone = docker.start(), docker.start(AutoRemove=True)
        docker(f"POST /containers/{halted}/stop")
    end_daemons(os.environ["PINFOLD_HOME"])
    with on_host(user) as docker:
        eventually(lambda: docker.state(kept)["Running"])
        eventually(lambda: gone not in str(docker("GET /containers/json", all=1)))
        assert [docker.state(id)["Status"] for id in (halted, plain)] == ["exited"] * 2


def test_gvisor_is_imposed(user):
    need_program("runsc")
    with on_host(user, "--runtime", "gvisor") as docker:
        assert "gVisor" in docker.run("dmesg; touch /v/f", Binds=["of-gvisor:/v"], Runtime="runsc")
