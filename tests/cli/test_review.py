import re
import subprocess
from pathlib import Path

import pytest

from pinfold.backends.local.review import is_git_data
from tests.cli.rig import tree, write

EDIT = (
    "echo new >changed; echo fresh >'sub dir'/added; rm removed; chmod +x tool; "
    "printf '\\0\\1' >binary"
)
AFTER = {
    "changed": b"new\n",
    "sub dir": False,
    "sub dir/added": b"fresh\n",
    "tool": b"old\n",
    "binary": b"\0\1",
}


@pytest.fixture
def before(user):
    for name in ("changed", "removed", "tool"):
        write(user.project / name, "old\n")
    (user.project / "sub dir").mkdir()
    return tree(user.project)


def test_changes_are_shown_and_held_back(user, before):
    done = user.run(EDIT + "; cat changed; exit 3", "--review", input="y\n", status=3)
    assert done.stdout == "new\n"
    assert "-old\n+new\n" in done.stderr
    assert "2 added, 2 changed, 1 removed" in done.stderr
    assert "give --apply" in done.stderr
    assert tree(user.project) == before


@pytest.mark.parametrize("flags", [[], ["--image", "test-busybox"]])
def test_apply_needs_no_terminal(user, before, busybox, flags):
    user.run(EDIT, "--apply", *flags)
    assert tree(user.project) == AFTER
    assert (user.project / "tool").stat().st_mode & 0o100


def test_a_saved_diff_applies_with_git(user, before):
    said = user.run(EDIT, "--save-diff=~/saved.diff").stderr
    assert "Binary files /dev/null and b/binary differ" in said
    assert tree(user.project) == before
    user.host("git apply ~/saved.diff")
    assert tree(user.project) == {k: v for k, v in AFTER.items() if k != "binary"}


def test_the_diff_can_go_down_a_pipe(user, before):
    assert "-old\n+new\n" in user.run(EDIT, "--save-diff", "/dev/stdout").stdout


@pytest.mark.parametrize(
    ("path", "said"),
    [("absent/x", "folder is missing"), (".", "is a folder"), ("link", "a sandbox could")],
)
def test_a_bad_place_for_the_diff_is_refused_before_the_run(user, path, said):
    (user.project / "link").symlink_to(user.home / ".gitconfig")
    assert said in user.refused("--save-diff", path)


def test_a_link_planted_during_the_run_does_not_redirect_the_diff(user):
    victim = write(user.home / "victim", "original")
    (out := user.home / "out").mkdir()
    done = user.run(
        f"touch a; ln -s {victim} {out}/d", "--rw", out, "--save-diff", out / "d", status=125
    )
    assert "The diff, without binary files, is in" in done.stderr
    assert victim.read_text() == "original"


def test_no_change_is_said_so(user, before):
    assert (
        user.run("cat changed", "--review").stderr
        == "pinfold: the command changed nothing in the workspace\n"
    )


def test_content_and_names_cannot_steer_the_terminal(user):
    shown = user.run(
        "printf 'evil\\033[2K\\rgood\\342\\200\\256\\n' >\"$(printf 'a\\033[8m')\"",
        "--review",
        text=False,
    ).stderr
    assert b"+evil\\x1b[2K\\rgood\\u202e\n" in shown
    assert not re.search(rb"[\x1b\r]", shown)


@pytest.mark.parametrize(("keys", "applied"), [("y\n", True), ("\n", False), ("\x03", False)])
def test_a_terminal_is_asked(shell, user, keys, applied):
    shell.enter("pinfold run --review -- sh -c 'echo line >file'")
    assert "\x1b[32m+line" in shell.expect(r"\[y/N\] ")
    shell.type(keys)
    assert "Traceback" not in shell.prompt()
    assert (user.project / "file").exists() == applied


def test_a_conflict_applies_nothing_and_keeps_the_diff(user, before):
    with user.start(EDIT + "; echo ready; cat", "--apply", stdin=subprocess.PIPE) as process:
        process.stdout.readline()
        write(user.project / "changed", "the user's own\n")
        said = process.communicate()[1]
    assert process.returncode == 125
    assert "changed meanwhile at changed" in said
    assert tree(user.project) == before | {"changed": b"the user's own\n"}
    assert "+fresh" in Path(re.search(r"binary files, is in (.*)\.\n", said)[1]).read_text()


def test_a_commit_is_applied_and_what_git_obeys_is_not(user):
    user.host("git init -q --template=; git commit -q --allow-empty -m first")
    script = (
        "echo a >a; git add a; git commit -qm inside; touch .git/hooks/x || true; "
        "touch .git/commondir"
    )
    said = user.run(script, "--apply").stderr
    assert "in git's history and index, not shown" in said
    assert "left .git/commondir as it was" in said
    assert not (user.project / ".git/hooks").exists()
    assert user.host("git log --format=%s; git status --short") == "inside\nfirst\n"


def test_replacing_the_whole_git_folder_does_not_replace_its_config(user):
    user.host("git init -q")
    config = (user.project / ".git/config").read_text()
    user.run("mv .git old || true; mkdir -p .git; echo evil >.git/config || true", "--apply")
    assert (user.project / ".git/config").read_text() == config


def test_only_gits_own_history_is_left_out_of_the_diff():
    hidden = [".git/index", ".git/objects/ab/cd", "a/.git/refs/heads/main", ".git/logs"]
    shown = [
        "index",
        ".git/index.py",
        ".git/config",
        ".git/objects/info/alternates",
        ".git/refs/a/.git/config",
    ]
    assert [*filter(is_git_data, hidden + shown)] == hidden
