"""Neither side loses a branch or a staged change, whatever befalls the mirror."""

import os
import signal
from pathlib import Path

from pinfold.rootfs.git.mirror import Mirror
from tests.cli.rig import descendants, is_alive
from tests.support import eventually

PLANT = "git init -q new; git -C new commit -q --allow-empty -m new; git add new 2>/dev/null"


def named(run, name):
    pids = [pid for pid in descendants(run.pid) if is_alive(pid)]
    return [pid for pid in pids if Path(f"/proc/{pid}/comm").read_text() == f"{name}\n"]


def test_a_killed_watcher_is_replaced(repo):
    script = "echo; read go; git pack-refs --all; touch a; git add a; echo; read go"
    with repo.user.start(script, stdin=-1) as run:
        run.stdout.readline()
        (watcher,) = named(run, "pinfold-git")
        os.kill(watcher, signal.SIGKILL)
        print(file=run.stdin, flush=True)
        run.stdout.readline()
        eventually(lambda: repo.host("git status --short; git branch") == "A  a\n* main\n")
        assert run.communicate("\n")[1] == ""


def test_a_change_that_loses_to_the_hosts_is_named_with_its_object(repo):
    with repo.sandbox() as inside:
        repo.host("cp .git/index ~/index; touch .git/index.lock")
        blob = inside("echo inside >file; git add file; git rev-parse :file").strip()
        repo.host(
            "echo host >file; GIT_INDEX_FILE=~/index git add file\n"
            "mv ~/index .git/index; rm .git/index.lock"
        )
        assert inside("git show :file") == "host\n"
    assert repo.said(".git/index was changed on both sides", "file", blob)


def test_a_merge_that_meets_a_lock_inside_does_not_undo_the_next_change(repo, tmp_path):
    git_dir, private = repo.path / ".git", tmp_path / "0/private"
    private.mkdir(parents=True)
    setup = {"host": str(git_dir), "common": str(git_dir), "checkout": str(repo.path)}
    setup |= {key: [] for key in ("sealed", "gitlinks", "writable", "views", "own")}
    setup |= {"inode": git_dir.stat().st_ino, "bound": ["objects", "refs"], "has_git": True}
    inside = f"export GIT_INDEX_FILE={private}/index; "
    with Mirror(str(private.parent), setup) as mirror:
        mirror.seed(b"")
        repo.host(f"touch b; git add b; {inside} echo 1 >a; git add a; touch {private}/index.lock")
        assert mirror.sync() == ["index"]
        repo.host(f"{inside} rm {private}/index.lock; echo 2 >a; git add a")
        assert mirror.sync() == []
    assert repo.host(f"git show :a :b; {inside} git show :a :b") == "2\n2\n"


def test_nothing_that_the_mirror_held_back_comes_after_a_rollback(repo):
    repo.add_submodule(checked_out=False)
    with repo.sandbox() as inside:
        snapshot = repo.box.snapshot()
        inside(f"git -c protocol.file.allow=always submodule -q update --init; {PLANT}")
        repo.box.rollback(snapshot)
        snapshot.delete()
        state = "git status --short; ls -A libs/sub"
        assert inside(state) == repo.host(state) == ""
