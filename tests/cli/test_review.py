import json
import os
import re
import signal
import subprocess

import pytest

from pinfold.backends.local.review import is_git_data
from tests.cli.rig import descendants, tree, write
from tests.support import eventually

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
    [("absent/x", "directory is missing"), (".", "is a directory"), ("link", "a sandbox could")],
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
    assert "pinfold review " in done.stderr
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


def kept(user):
    listed = json.loads(user.pinfold("review", "--json").stdout)
    return [each["id"] for each in listed if each["workspace"] == str(user.project)]


def answer(shell, *keys):
    """Gives all that was shown up to the last question."""
    shown = ""
    for each in keys:
        shown += shell.expect(r"(discard|\[q\]uit): ")
        shell.type(each)
    return shown


@pytest.mark.parametrize(
    ("keys", "outcome"),
    [
        (["y\n"], "applied"),
        (["\n", "x\n", "n\n"], "kept"),
        (["\x03"], "kept"),
        (["\x04"], "kept"),
        (["discard\n"], "gone"),
    ],
)
def test_a_terminal_is_asked_and_only_a_clear_answer_discards(shell, user, keys, outcome):
    shell.enter("pinfold run --review -- sh -c 'echo line >file'")
    assert "\x1b[32m+line" in answer(shell, *keys)
    assert "Traceback" not in shell.prompt()
    assert (user.project / "file").exists() == (outcome == "applied")
    assert len(kept(user)) == (outcome == "kept")


def test_a_closed_terminal_keeps_the_changes(shell, user):
    shell.enter("pinfold run --review -- touch file")
    shell.expect("discard: ")
    os.kill(next(iter(descendants(shell.process.pid))), signal.SIGHUP)
    user.pinfold("review", "--apply", *eventually(lambda: kept(user)))
    assert tree(user.project) == {"file": b""}


def test_what_was_not_applied_can_be_applied_later_binary_files_too(user, before):
    [id] = re.findall(r"pinfold review (\w+)", user.run(EDIT, "--review").stderr)
    assert "-old\n+new\n" in user.pinfold("review", cwd=user.project / "sub dir").stderr
    assert "no review is kept" in user.pinfold("review", cwd=user.home, status=125).stderr
    assert tree(user.project) == before
    user.pinfold("review", "--apply", id, cwd=user.home)
    assert tree(user.project) == AFTER
    assert "there is no review" in user.pinfold("review", id, status=125).stderr


def test_a_kept_review_expires_when_a_later_one_is_kept(user, pinfold_home):
    user.run("touch a", "--review")
    os.utime(pinfold_home / "reviews" / kept(user)[0], (0, 0))
    user.run("touch b", "--review")
    user.pinfold("review", "--discard", *kept(user))
    assert kept(user) == [] and tree(user.project) == {}


def test_a_conflict_applies_nothing_and_keeps_the_changes(shell, user, before):
    with user.start(EDIT + "; echo ready; cat", "--apply", stdin=subprocess.PIPE) as process:
        process.stdout.readline()
        write(user.project / "changed", "the user's own\n")
        said = process.communicate()[1]
    assert process.returncode == 125
    assert "changed meanwhile at changed" in said
    assert "meanwhile at changed" in user.pinfold("review", "--apply", status=125).stderr
    assert tree(user.project) == before | {"changed": b"the user's own\n"}
    shell.enter("pinfold review")
    assert "Overwrite your version?" in answer(shell, "y\n", "c\n", "a\n", "n\n")
    shell.prompt()
    assert tree(user.project) == AFTER | {"changed": b"the user's own\n"}


def test_files_are_chosen_one_by_one_and_the_rest_wait(shell, user):
    for name in ("gone/a", "gone/b", "swapped/inner"):
        write(user.project / name, "old\n")
    script = "rm -r gone swapped; touch swapped; mkdir -p new/in; touch new/in/x new/y"
    shell.enter(f"pinfold run --review -- sh -c '{script}'")
    answer(shell, "c\n", "y\n", "n\n", "y\n", "q\n")
    assert "2 of 5 were applied" in shell.prompt()
    files = {name for name, content in tree(user.project).items() if content is not False}
    assert files == {"gone/b", "new/in/x", "swapped/inner"}
    user.pinfold("review", "--apply")
    after = {"new": False, "new/in": False, "new/in/x": b"", "new/y": b"", "swapped": b""}
    assert tree(user.project) == after


MODULES = (
    "mkdir -p node_modules/a; for n in $(seq 50); do echo module >node_modules/a/$n.js; done; "
    "chmod +x node_modules/a/1.js; "
)


def test_what_git_ignores_is_counted_and_what_matters_in_it_is_not_folded(user):
    write(user.project / ".gitignore", "node_modules/\n.env\n")
    write(user.project / "src/main.py", "old\n")
    user.host("git init -q; git add .; git commit -qm first")
    hiding = "echo src/ >>.gitignore; (cd src; touch $(seq 30)); echo tracked >src/main.py; "
    script = MODULES + hiding + "echo obeyed >src/.envrc; echo lone >.env"
    said = user.run(script, "--apply").stderr
    assert "ignored  node_modules/  (50 added; 1 executable)" in said
    assert "ignored  src/  (30 added)" in said and "+module" not in said
    assert "src/.envrc  (A TOOL ON YOUR HOST OBEYS IT)" in said
    assert said.index("80 that git ignores") < said.index("diff --git")
    assert all(line in said for line in ("+tracked", "+obeyed", "+lone"))
    assert len(tree(user.project / "node_modules")) == 51


def test_a_long_diff_and_the_ignored_files_go_through_the_pager(shell, user):
    write(user.project / "job", MODULES + "echo node_modules >.gitignore; seq 100 >long")
    shell.enter("PAGER='sed s/^/paged:/' pinfold run --review -- sh job")
    assert "+100" not in answer(shell, "d\n")
    assert "paged:\x1b[32m+100" in (shown := answer(shell, "i\n")) and "+module" not in shown
    assert "paged:\x1b[32m+module" in answer(shell, "discard\n")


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
