import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx2

from tests.api.console.rig import origin, through_proxy
from tests.rigs.server import KEY_HEADER, serving
from tests.support import eventually

BUSY = ["sh", "-c", "echo $$ >> starts; until [ -e finish ]; do echo >> beats; sleep 0.5; done"]


def test_twenty_busy_sandboxes_survive_a_killed_server(tmp_path):
    policy = {"defaultAction": "deny", "egress": [{"action": "allow", "target": "a.test"}]}
    with serving(tmp_path) as server, ThreadPoolExecutor(4) as pool:
        ids = list(
            pool.map(lambda _: server.create(entrypoint=BUSY, networkPolicy=policy), range(20))
        )
        paused = server.create()
        server.http.post(f"/v1/sandboxes/{paused}/pause")
        endpoint = server.http.get(f"/v1/sandboxes/{ids[0]}/endpoints/44772").json()
        once = "echo ran >> count; until [ -e go ]; do sleep 0.1; done; cat count"
        retry = {"Idempotency-Key": "once"}
        cut_off = pool.submit(server.run, ids[0], once, headers=retry)
        eventually(lambda: server.run(ids[0], "cat count") == "ran")
        server.process.kill()
        assert isinstance(cut_off.exception(), httpx2.TransportError)
        server.kill()
        server.start()

        assert list(pool.map(lambda id: server.run(id, "wc -l < starts"), ids)) == ["1"] * 20
        beats = server.run(ids[5], "wc -l < beats")
        eventually(lambda: server.run(ids[5], "wc -l < beats") != beats)
        server.run(ids[0], "touch go")
        assert server.run(ids[0], once, headers=retry) == "ran"
        with server.client(None) as keyless:
            ping = keyless.get(f"http://{endpoint['endpoint']}/ping", headers=endpoint["headers"])
        assert ping.status_code == 200 and KEY_HEADER not in endpoint["headers"]
        assert server.http.get(f"/v1/sandboxes/{ids[1]}/networkpolicy").json()["policy"] == policy
        assert server.status(paused)["state"] == "Paused"
        server.http.post(f"/v1/sandboxes/{paused}/resume")
        assert server.run(paused, "echo awake") == "awake"
        server.run(ids[2], "(sleep 1; touch finish) > /dev/null 2>&1 &")
        eventually(lambda: server.status(ids[2])["state"] == "Terminated")

        assert "already using" in server.command("serve", "--port", "0").stderr
        assert server.command("serve", "--stop").returncode == 0
        assert server.process.wait() == 0
        server.start()
        assert {server.status(id)["reason"] for id in ids[3:]} == {"server_stopped"}


def test_after_a_reboot_sandboxes_have_failed_and_stored_things_are_whole(tmp_path):
    def claim(name, **more):
        return {"name": name, "mountPath": f"/{name}", "pvc": {"claimName": name, **more}}

    with serving(tmp_path) as server:
        id = server.create(volumes=[claim("v"), claim("t", deleteOnSandboxTermination=True)])
        server.run(id, "echo volume > /v/file; echo snapshot > file")
        snapshot = server.http.post(f"/v1/sandboxes/{id}/snapshots").json()["id"]
        assert server.kill(signal.SIGTERM) == 0
        # As a shutdown does, this ends the keeper without a word to the records.
        end_keeper = "from pinfold.backends.local import hosting; assert hosting.stop()"
        subprocess.run([sys.executable, "-c", end_keeper], env=server.env, check=True)
        server.start()
        assert (server.status(id)["state"], server.status(id)["reason"]) == (
            "Failed",
            "sandbox_lost",
        )
        copy = server.create(snapshotId=snapshot, volumes=[claim("v")])
        assert server.run(copy, "cat file /v/file") == "snapshot\nvolume"
        assert not (server.home / "volumes/default/t").exists()


def test_a_delete_is_not_acknowledged_while_the_end_cannot_be_recorded(tmp_path):
    with serving(tmp_path) as server:
        id = server.create(entrypoint=["sh", "-c", "until [ -e go ]; do sleep 0.02; done"])
        (path,) = server.home.glob("server/*.db")
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            refuse = "begin select raise(fail, 'no room'); end"
            database.execute(f"create trigger no_room before update on sandboxes {refuse}")
            server.run(id, "(sleep 0.1; touch go) >/dev/null 2>&1 &")
            eventually(lambda: server.http.get(f"/v1/sandboxes/{id}").status_code == 503)
            assert server.http.delete(f"/v1/sandboxes/{id}").status_code == 503
            database.execute("drop trigger no_room")
        assert server.status(id)["state"] == "Terminated"
        assert server.http.delete(f"/v1/sandboxes/{id}").status_code == 204
        assert server.http.get("/v1/sandboxes").json()["items"] == []


def test_each_verdict_is_saved_and_survives_a_killed_server(tmp_path):
    with serving(tmp_path) as server, origin() as host:
        ids = [server.create(networkPolicy={"defaultAction": "deny"}) for _ in range(2)]
        for total in (1, 2):
            for id in ids:
                server.run(id, through_proxy(host.target))
                log = server.home / "server/network-logs" / id
                eventually(
                    lambda n=total, log=log: log.exists() and log.read_text().count("\n") > n
                )
        server.kill()
        server.start()
        for id in ids:
            events = server.http.get(f"/v1/sandboxes/{id}/pinfold/network-log").json()["events"]
            assert [event["allowed"] for event in events] == [False, False]
