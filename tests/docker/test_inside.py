"""`--docker`: the socket that a sandbox's own code holds."""

import io
import os
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from pinfold.backends.local.origin import image_store
from pinfold.backends.named import locations, store
from pinfold.backends.named.backend import NamedBackend
from pinfold.host.state import state_dir
from tests.cli.rig import write
from tests.docker.rig import in_sandbox, on_host, tar_of
from tests.rigs.named import remove_all
from tests.rigs.network import Rig, inside
from tests.rigs.registry import real_registry
from tests.support import eventually

FETCH = "wget -qO /dev/null http://{}/ 2>/dev/null && echo reached || echo blocked"


def names(docker):
    return [
        [each["Names"] for each in docker("GET /containers/json", all=1)],
        [each["Name"] for each in docker("GET /volumes")["Volumes"]],
        [each["Name"] for each in docker("GET /networks")[3:]],
        sorted(tag for each in docker("GET /images/json") for tag in each["RepoTags"]),
    ]


def test_it_sees_only_its_own_and_moves_no_name_of_the_users(user):
    with on_host(user) as host, in_sandbox(user) as own, in_sandbox(user, name="other") as other:
        for docker in (host, other):
            docker("POST /networks/create", {"Name": "theirs"})
            theirs = docker.start(name="theirs", Binds=["theirs:/v"])
            build = tar_of(("Dockerfile", f"FROM base\nLABEL private={theirs}"))
            docker("POST /build", build, t="private")
            image = docker("GET /images/private/json")["Id"]
            assert names(own) == [[], [], [], ["base:latest"]]
            for ref in (theirs, theirs[:12], "theirs", "dev", "..", "other"):
                own(f"GET /containers/{ref}/json", status=404)
                own.create(status=404, VolumesFrom=[ref])
            own.create(status=404, NetworkMode=docker("GET /networks/theirs")["Id"])
            for ref in (image, image[7:19]):
                own(f"GET /images/{ref}/get", status=404)
                own.create(status=404, config={"Image": ref})
                assert (
                    "No such"
                    in own(
                        "POST /build",
                        tar_of(("Dockerfile", f"FROM {ref}")),
                    )["error"]
                )
        before = names(host), host("GET /images/base/json")["Id"]
        own("POST /build", tar_of(("Dockerfile", "FROM base\nRUN touch /new")), t="base")
        own("POST /images/base/tag", repo="private")
        own("POST /commit", container=own.create(name="theirs"), repo="more")
        own("POST /images/load", own("GET /images/more/get"))
        own("DELETE /images/private")
        own("POST /images/prune", filters={"dangling": ["false"]})
        assert (names(host), host("GET /images/base/json")["Id"]) == before
        host("DELETE /images/private")


def test_its_containers_stop_with_it_and_go_with_it(user):
    with in_sandbox(user) as docker:
        docker.run("echo kept >/v/f", Binds=["data:/v"])
        plain, always = docker.start(), docker.start(RestartPolicy={"Name": "always"})
        for verb, state in (("pause", "paused"), ("resume", "running")):
            NamedBackend().open("dev").ask(verb)
            assert docker.state(plain)["Status"] == state
        docker("POST /build", tar_of(("Dockerfile", "FROM base\nLABEL only=here")), t="own")
        built = docker("GET /images/own/json")["Id"]
        user.pinfold("stop", "dev")
        assert {each.state for each in store.every(state_dir())} == {"stopped"}
        assert "only while" in user.pinfold("start", plain[:20], status=125).stderr
        user.pinfold("start", "dev")
        eventually(lambda: docker.state(always)["Running"])
        assert not docker.state(plain)["Running"]
        assert docker.run("cat /v/f", Binds=["data:/v"]) == "kept\n"
    owner = locations.id_of(locations.named(state_dir(), "dev"))
    user.pinfold("rm", "--force", "dev")
    assert os.listdir(f"{state_dir()}/sandboxes") == ["names"]
    assert [hold for hold in image_store(state_dir()).holds() if owner in hold] == []
    assert built not in [row.id for row in image_store(state_dir()).list()]
    ping = 'curl -s --unix-socket "${DOCKER_HOST#unix://}" d/_ping'
    assert user.run(ping, "--docker").stdout == "OK" and locations.stored(state_dir()) == []


def test_a_bind_is_what_the_sandbox_sees(user):
    canary = write(user.home / "canary", "outside")
    write(user.project / ".env", "hidden")
    fixed = write(user.home / "docs/page", "fixed").parent
    user.host("git init -q; mkdir sub; ln -s ../canary relative; ln -s $PWD/../canary absolute")
    with in_sandbox(user, "--ro", fixed, "--hide", ".env") as docker:
        work = [f"{user.project}:/w", f"{fixed}:/docs:rw", "/:/all"]
        attempts = [
            "cat /w/.env | grep hidden",
            f"cat /all{canary}",
            "touch /docs/new",
            f"touch /all{fixed}/new",
            "touch /w/.git/hooks/pre-commit",
            "mv /w/.git /w/moved",
            "umount /w/.env",
        ]
        script = "; ".join(f"({each}) >/dev/null 2>&1 && echo '{each}'" for each in attempts)
        assert docker.run(f"{script}; cat /docs/page; echo x >/w/made", Binds=work) == "fixed"
        assert (user.project / "made").read_text() == "x\n"
        for source in (
            canary,
            user.project / "relative",
            user.project / "absolute",
            "/proc/1/root",
        ):
            mount = {"Type": "bind", "Source": str(source), "Target": "/x"}
            assert "cannot bind" in docker.create(status=400, Mounts=[mount])
        # A link that is swapped in later is followed in the sandbox's view too.
        id = docker.create("cat /x/canary", Binds=[f"{user.project}/sub:/x"])
        user.host(f"rmdir sub; ln -s {user.home} sub")
        docker(f"POST /containers/{id}/start")
        assert docker(f"POST /containers/{id}/wait")["StatusCode"] == 1
        docker(f"GET /containers/{id}/archive", status=404, path="/x/canary")
        docker.run("cp /bin/busybox /w/suid; chmod 4755 /w/suid", Binds=work)
        assert os.geteuid() or not (user.project / "suid").stat().st_mode & 0o4000


@pytest.mark.filterwarnings("ignore:.*was made or replaced")
def test_a_container_with_a_bind_ends_when_a_hidden_file_is_replaced(user):
    write(user.project / ".env", "hidden")
    with in_sandbox(user, "--hide", ".env") as docker:
        bound, apart = docker.start(Binds=[f"{user.project}:/w"]), docker.start()
        os.replace(write(user.project / "new", "hidden still"), user.project / ".env")
        assert docker(f"POST /containers/{bound}/wait")["StatusCode"] == 137
        assert docker.state(apart)["Running"]


def test_containers_and_builds_count_against_its_limits(user):
    with in_sandbox(user, "--pids", 60) as docker:
        fill = "for i in $(seq 35); do sleep 999 & done; touch /full"
        first = docker.start(f"{fill}; wait")
        eventually(lambda: docker.exec(first, "ls /full") == "/full\n")
        build = tar_of(("Dockerfile", f"FROM base\nRUN {fill}"))
        assert "error" in docker("POST /build", build)
        assert "filled" not in docker.run(f"{fill}; echo filled")
        docker(f"DELETE /containers/{first}", force=1)
        assert "error" not in docker("POST /build", build)
    assert "disk" in user.refused("--docker", "--disk", "1G")
    assert "host's network" in user.refused("--docker", "--network", "host")


def test_a_port_is_published_on_its_loopback_alone(user):
    with in_sandbox(user) as docker:
        docker.start("httpd -f -h /etc", PortBindings={"80/tcp": [{"HostPort": "18473"}]})
        fetch = "curl -s 127.0.0.1:18473/passwd"
        eventually(lambda: "root" in user.run(fetch, "--name", "dev", status=None).stdout)
        user.host(fetch, status=7)


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig


@inside
def test_containers_pulls_and_builds_have_its_policy_as_that_changes(rig, user):
    try:
        with in_sandbox(user, "--allow", "allowed.test") as docker:
            id = docker.start()
            assert docker.exec(id, FETCH.format("allowed.test")) == "reached\n"
            assert docker.exec(id, FETCH.format("other.test")) == "blocked\n"
            for host in ("allowed.test", "other.test"):
                run = f"FROM base\nRUN wget -qO /dev/null http://{host}/"
                assert ("error" in docker("POST /build", tar_of(("Dockerfile", run)))) == (
                    host == "other.test"
                )
            said = docker("POST /images/create", status=500, fromImage="other.test/app", tag="1")
            assert "cannot reach other.test:443" in said["message"]
            assert "other.test" not in str(rig.seen("http") + rig.seen("dns"))
            docker("POST /networks/create", {"Name": "closed", "Internal": True})
            assert docker.run(FETCH.format("allowed.test"), NetworkMode="closed") == "blocked\n"
            user.pinfold("allow", "dev", "other.test")
            user.pinfold("deny", "dev", "allowed.test")
            assert docker.exec(id, FETCH.format("allowed.test")) == "blocked\n"
            assert docker.exec(id, FETCH.format("other.test")) == "reached\n"
        with on_host(user) as docker, on_host(user, "--allow", "other.test") as strict:
            assert docker.run(FETCH.format("allowed.test")) == "reached\n"
            assert docker.run(FETCH.format("private.test")) == "blocked\n"
            assert strict.run(FETCH.format("allowed.test")) == "blocked\n"
    finally:
        remove_all()


def test_a_pull_reaches_neither_the_hosts_loopback_nor_its_logins(user, tmp_path):
    with real_registry(tmp_path) as registry:
        registry.log_in(write(Path(user.env["HOME"], ".docker/config.json"), "").parent)
        pull = {"fromImage": f"{registry.host}/app", "tag": "1"}
        with in_sandbox(user) as docker:
            assert "cannot reach" in docker("POST /images/create", status=500, **pull)["message"]
            user.pinfold("allow", "dev", registry.host)
            docker("POST /images/create", status=401, **pull)


def test_knowing_the_digest_of_the_users_layer_does_not_get_it(user):
    with on_host(user) as host, in_sandbox(user, base=False) as own:
        with tarfile.open(fileobj=io.BytesIO(whole := host("GET /images/base/get"))) as tar:
            small = [each for each in tar if each.isfile() and each.size < 100_000]
            outline = tar_of(*((e.name, tar.extractfile(e).read().decode()) for e in small))
        own("POST /images/load", outline, 500)
        assert names(own)[3] == []
        own("POST /images/load", whole)
        assert own.run("echo ran") == "ran\n"


@pytest.fixture
def page(tmp_path):
    """A server on the host's loopback, and a script that asks for its page."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield (place := f"127.0.0.1:{server.server_port}"), FETCH.format(place)
        server.shutdown()


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200)
        self.end_headers()


def test_a_build_follows_the_policy_and_ends_with_the_sandbox(user, page):
    place, fetch = page
    context = tar_of(("Dockerfile", f"FROM base\nRUN while sleep .1; do {fetch}; done # {place}"))
    with in_sandbox(user, "--allow", place) as docker, docker.connect() as sock:
        sock.sendall(b"POST /build HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(context) + context)
        with sock.makefile() as lines:
            assert '{"stream":"reached\\n"}\n' in lines
            user.pinfold("deny", "dev", place)
            assert '{"stream":"blocked\\n"}\n' in lines
            user.host(f"pgrep -f 'done # {place[:-1]}[{place[-1]}]'")
            user.pinfold("stop", "dev")
            user.host(f"pgrep -f 'done # {place[:-1]}[{place[-1]}]'", status=1)


def test_a_start_that_had_to_wait_gets_the_policy_of_then(user, page):
    place, fetch = page
    with in_sandbox(user, "--allow", place) as docker, docker.connect() as slow:
        id = docker.create(Binds=[f"{user.project}:/w"])
        head = f"PUT /containers/{id}/archive?path=/ HTTP/1.1\r\nHost: d\r\nContent-Length: 9\r\n"
        slow.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert b" 100 " in slow.recv(100)  # It has the container's files by now.
        with ThreadPoolExecutor() as pool:
            starting = pool.submit(docker, f"POST /containers/{id}/start")
            user.pinfold("deny", "dev", place)
            slow.close()
            starting.result()
        assert docker.exec(id, fetch) == "blocked\n"
        user.pinfold("allow", "dev", place)
        assert docker.exec(id, fetch) == "reached\n"


def test_it_starts_again_whatever_the_last_run_left_at_the_sockets_path(user):
    ping = 'curl -s --unix-socket "${DOCKER_HOST#unix://}" d/_ping'
    spoil = 's=${DOCKER_HOST#unix://}; rm "$s"; mkdir -p "$s/deep"'
    for script in (ping, f"{ping}; {spoil}", ping):
        assert user.run(script, "--name", "dev", "--docker").stdout == "OK"
