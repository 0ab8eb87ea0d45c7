import json
import subprocess
import sys

from pinfold import Sandbox


def snapshot(*arguments):
    command = [sys.executable, "-m", "pinfold", "snapshot", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_snapshot_is_listed_made_an_image_and_removed(busybox):
    with Sandbox(image=busybox) as box:
        box.files.write("a", "kept")
        taken = box.snapshot("listed")
    newest = json.loads(snapshot("ls", "--json").stdout)[0]
    assert (newest["id"], newest["name"]) == (taken.id, "listed")
    image = snapshot("commit", "listed", "committed:1").stdout.strip()
    assert snapshot("rm", "listed").stdout == f"{taken.id}\n"
    assert snapshot("rm", "listed").stderr.startswith("pinfold: there is no snapshot 'listed'")
    with Sandbox(image=image) as box:
        assert box.run("cat a").stdout == "kept"


def test_rm_says_when_an_older_snapshot_has_the_name(busybox):
    with Sandbox(image=busybox) as box:
        older, newer = box.snapshot("twice"), box.snapshot("twice")
    first, second = snapshot("rm", "twice"), snapshot("rm", "twice")
    assert (first.stdout, second.stdout, second.stderr) == (f"{newer.id}\n", f"{older.id}\n", "")
    assert "still named twice" in first.stderr
