"""The command line, with no server."""

import json
import os
import socket
import subprocess
import urllib.request
from pathlib import Path

from tests.cli.rig import PINFOLD, Shell, tree, write
from tests.support import eventually


def listed(user, *flags):
    return {row["name"]: row for row in json.loads(user.pinfold("ps", "--json", *flags).stdout)}


def test_run_creates_one_and_then_re_enters_it_from_anywhere(user, state):
    write(user.project / "pinfold.toml", 'env = ["FROM=file"]')
    write(user.home / "elsewhere/pinfold.toml", 'env = ["FROM=elsewhere"]')
    (user.project / "sub").mkdir()
    user.run("echo kept >~/file", "--name", "dev", "-e", "PASSED", env={"PASSED": "unstored"})
    assert b"unstored" not in next(Path(state).glob("sandboxes/*/sandbox.json")).read_bytes()
    assert "needs PASSED" in user.refused("--name", "dev")
    show, user.env["PASSED"] = "echo $(cat ~/file) $FROM $PASSED $PWD; exit 3", "anew"
    for start, inside in ((user.home / "elsewhere", user.project), (user.project / "sub",) * 2):
        said = user.run(show, "--name", "dev", cwd=start, status=3).stdout
        assert said == f"kept file anew {inside}\n"
    assert "workspace conflicts" in user.refused("--name", "dev", "--no-workspace")
    assert "--learn" in user.refused("--name", "dev", "--learn")
    assert "--name" in user.refused("-d")


def test_a_detached_one_is_listed_read_stopped_started_and_removed(user):
    id = user.run("echo out; echo err >&2; sleep 600", "--name", "my.dev", "-d").stdout.strip()
    assert user.pinfold("ps").stdout.splitlines()[1].split()[:3] == [id, "Running", "my.dev"]
    assert user.pinfold("exec", "-i", id[:6], "cat", input="typed").stdout == "typed"
    assert "--force" in user.pinfold("rm", "my.dev", status=125).stderr
    user.pinfold("kill", "my.dev")
    assert listed(user) == {} and listed(user, "-a")["my.dev"]["exit_code"] == 137
    user.pinfold("start", "my.dev")
    argv = [*PINFOLD, "logs", "--follow", "my.dev"]
    with subprocess.Popen(argv, stdout=-1, stderr=-1, env=user.env) as follower:
        assert [follower.stderr.readline() for _ in "12"] == [b"err\n"] * 2
        user.pinfold("stop", "my.dev")
        assert follower.stdout.read() == b"out\nout\n"
    last = user.pinfold("logs", "--tail", "1", "my.dev")
    assert last.stdout + last.stderr in ("out\n", "err\n")
    facts = json.loads(user.pinfold("inspect", "my.dev").stdout)
    assert (facts["state"], facts["settings"]["workspace"]) == ("Stopped", str(user.project))
    assert "no sandbox 'other'" in user.pinfold("rm", "other", "my.dev", status=125).stderr
    assert listed(user, "-a") == {}


def test_a_stopped_ones_files_are_copied_compared_forked_and_rolled_back(user):
    user.run("echo 1 >/tmp/n", "--name", "my-dev", "--no-workspace")
    user.pinfold("snapshot", "create", "my-dev", "named-one")
    user.pinfold("cp", write(user.project / "n", "2\n"), "my-dev:/tmp/")
    assert user.pinfold("diff", "my-dev").stdout == "added    /tmp/n\n"
    assert "-1\n+2\n" in user.pinfold("diff", "--patch", "--since", "named-one", "my-dev").stdout
    user.pinfold("fork", "my-dev", "copy")
    user.pinfold("rollback", "my-dev", "named-one")
    user.pinfold("snapshot", "rm", "named-one")
    user.pinfold("cp", "my-dev:/tmp/n", "back")
    assert (user.project / "back").read_text() == "1\n"
    assert user.pinfold("exec", "copy", "cat", "/tmp/n").stdout == "2\n"
    assert listed(user) == {}


def test_a_plain_run_is_reached_while_it_lasts(user):
    with user.start("echo mine >~/file; echo up; sleep 600") as running:
        running.stdout.readline()
        id = listed(user)[None]["id"]
        assert user.pinfold("exec", id[:8], "sh", "-c", "cat ~/file").stdout == "mine\n"
        user.pinfold("fork", "--share-workspace", id, "kept")
        assert "without a name" in user.pinfold("start", id, status=125).stderr
        user.pinfold("stop", id)
        assert running.wait() in (125, 143)
    assert [*listed(user, "-a")] == ["kept"]
    assert user.run("cat ~/file; pwd", "--name", "kept").stdout == f"mine\n{user.project}\n"


def test_a_port_is_published_while_it_runs_and_at_its_next_start(user, busybox):
    def page(port):
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(f"http://127.0.0.1:{port}/").read()
        except OSError:
            return None

    write(user.project / "index.html", "page")
    user.run("httpd -f -p 8000", "--name", "web", "--image", busybox, "-d")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        user.pinfold("publish", "web", f"{port}:8000", status=125)
    assert user.pinfold("publish", "web", f"{port}:8000").stdout == f"127.0.0.1:{port}\n"
    assert eventually(lambda: page(port)) == b"page"
    user.pinfold("kill", "web")
    assert page(port) is None
    user.pinfold("start", "web")
    assert eventually(lambda: page(port)) == b"page"
    user.pinfold("publish", "--remove", "web", "8000")
    assert page(port) is None and listed(user)["web"]["ports"] == []


def test_a_background_child_does_not_hold_run_up_and_a_killed_run_ends_its_command(user):
    user.pinfold("run", "--name", "dev", "-d")
    with open(user.tmp / "out", "w") as out:
        user.run("echo said; sleep 600 &", "--name", "dev", stdout=out, stderr=out)
    assert (user.tmp / "out").read_text() == "said\n"
    with user.start("echo $$; exec sleep 600", "--name", "dev") as running:
        pid = running.stdout.readline().strip()
        running.kill()
    eventually(lambda: user.run(f"kill -0 {pid}", "--name", "dev", status=None).returncode)


def test_held_back_changes_wait_in_the_sandbox_while_the_host_goes_on(user):
    for name in "abc":
        write(user.project / name, "old\n")
    said = user.run("echo new >a; echo new >b", "--name", "dev", "--review").stderr
    assert "stays in the sandbox: pinfold apply dev" in said
    write(user.project / "c", "host\n")
    user.run("echo more >>c", "--name", "dev")
    assert "+more" in user.pinfold("diff", "--patch", "dev").stdout
    shell = Shell(user)
    try:
        shell.enter("pinfold apply dev")
        for question, answer in (("discard: ", "c"), *(("uit: ", each) for each in "yny")):
            shell.expect(question)
            if answer == "c":
                assert "being reviewed" in user.refused("--name", "dev")
            shell.type(f"{answer}\n")
        shell.expect("2 of 3 were applied")
        shell.prompt()
    finally:
        shell.close()
    assert tree(user.project) == {"a": b"new\n", "b": b"old\n", "c": b"host\nmore\n"}
    write(user.project / "a", "later\n")
    assert user.run("cat a b", "--name", "dev").stdout == "later\nnew\n"
    write(user.project / "b", "clash\n")
    assert "changed meanwhile at b" in user.pinfold("apply", "dev", status=125).stderr


def test_once_all_is_applied_the_workspace_follows_the_host_again(user):
    user.run("echo new >a", "--name", "dev", "--apply")
    write(user.project / "a", "host\n")
    assert user.run("cat a; echo again >a", "--name", "dev").stdout == "host\n"
    user.pinfold("apply", "dev")
    assert tree(user.project) == {"a": b"again\n"}


def test_a_second_shell_keeps_it_running_after_the_first_has_left(user):
    first, second = Shell(user), Shell(user)
    try:
        first.enter("pinfold run --name dev -e SHARED=same")
        first.type("echo $((6 * 7))-$SHARED\n")
        first.expect("42-same")
        second.enter("pinfold shell dev")
        second.type("echo $((6 * 7))-$SHARED-$TERM\n")
        second.expect("42-same-vt100")
        first.type("exit 4\n")
        first.prompt()
        assert first.status() == 4 and "dev" in listed(user)
        second.type("exit\n")
        second.prompt()
        assert listed(user) == {}
    finally:
        first.close()
        second.close()


def test_names_complete(user):
    def offered(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": line.count(" ")}
        env = {"_PINFOLD_COMPLETE": "bash_complete", **words}
        return user.pinfold(env=env).stdout.split()

    user.run("true", "--name", "dev")
    assert offered("pinfold stop d") == offered("pinfold run --name d") == ["plain,dev"]
    assert offered("pinfold cp d") == ["plain,dev:"]
    os.mkdir(user.project / "docs")
    assert offered("pinfold cp d") == ["file,d"]
