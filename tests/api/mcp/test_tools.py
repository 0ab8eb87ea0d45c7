"""Every tool, in a sandbox of this machine and in one on a server."""

import base64
import re

import pytest
from mcp.shared.exceptions import MCPError

from tests.support import eventually

MORE = re.compile(r"\n\[more follows: continue with offset=(\d+)\]\Z")


@pytest.fixture(scope="module", params=["embedded", "server"])
def agent(request, connect, tmp_path_factory):
    flags, env = ["--env", "GREETING=hello", "--allow", "allowed.invalid"], {"CANARY": "private"}
    if request.param == "server":
        server = request.getfixturevalue("server")
        flags += ["--url", server.url]
        env["PINFOLD_API_KEY"] = server.key
    else:
        flags += ["--workspace", tmp_path_factory.mktemp("project")]
    with connect(*flags, env=env) as connected:
        yield connected


def pages(agent, tool, offset=0, **arguments):
    text = agent.ok(tool, offset=offset, **arguments)
    if more := MORE.search(text):
        return text[: more.start()] + pages(agent, tool, int(more[1]), **arguments)
    return text


def test_tools_are_described_and_take_nothing_that_widens_access(agent):
    tools = agent.tools()
    assert {name: set(tool.input_schema["properties"]) for name, tool in tools.items()} == {
        "run": {"command", "cwd", "timeout"},
        "run_code": {"code", "language", "timeout", "restart"},
        "read": {"path", "line", "lines", "offset"},
        "read_output": {"id", "offset"},
        "write": {"path", "content"},
        "patch": {"diff"},
        "list": {"path", "offset"},
        "snapshot": {"name", "live"},
        "rollback": {"snapshot"},
        "changes": {"since"},
    }
    fields = [f for tool in tools.values() for f in tool.input_schema["properties"].values()]
    assert all(field["description"] and field["type"] for field in fields)
    readers = {name for name, tool in tools.items() if tool.annotations.read_only_hint}
    assert readers == {"read", "read_output", "list", "changes"}
    assert "It can reach only allowed.invalid." in tools["run"].description


def test_a_bad_argument_is_refused_by_name_and_nothing_runs(agent):
    assert "network: Extra inputs" in agent.fails("run", command="touch ran", network="open")
    assert "timeout:" in agent.fails("run", command="touch ran", timeout=-1)
    assert "content: Field required" in agent.fails("write", path="ran")
    assert agent.fails("read", path="ran", lines=None).startswith("not_found: ")
    with pytest.raises(MCPError, match="no tool 'allow'"):
        agent.call("allow")


def test_a_command_gives_its_streams_and_status(agent):
    text = agent.fails("run", command='echo "$GREETING$CANARY"; printf "\\377" >&2; cat; exit 3')
    assert text == "hello\n[stderr]\n\ufffd\n[exit status 3]"
    agent.ok("write", path="sub/here", content="")
    assert agent.ok("run", command="ls", cwd="sub") == "here\n[exit status 0]"
    assert "timed out after 0.05 s" in agent.fails("run", command="sleep 600", timeout=0.05)


def test_a_withdrawn_command_is_killed_while_one_in_the_background_lives(agent):
    def running(seconds):
        return not agent.call("run", command=f"grep -qa '{seconds}[1]' /proc/*/cmdline").is_error

    agent.ok("run", command="sleep 7771 >/tmp/log 2>&1 &")
    call = agent.begin("run", command="sleep 8881")
    eventually(lambda: running(888))
    call.cancel()
    eventually(lambda: not running(888))
    assert running(777)


def test_long_output_is_cut_and_all_of_it_can_be_read(agent):
    whole = "".join(f"{n}\n" for n in range(1, 20001))
    text = agent.ok("run", command="seq 20000")
    note = re.search(r"\n\[(\d+) bytes cut: read_output with id=(\d+), offset=(\d+) .*\n", text)
    head = text[: note.start()]
    assert len(text) < 14000
    assert text.endswith("\n20000\n[exit status 0]")
    assert head + pages(agent, "read_output", int(note[3]), id=int(note[2])) == whole
    assert agent.fails("read_output", id=999).startswith("output_not_found")


def test_a_flood_still_shows_its_true_end(agent):
    text = agent.ok("run", command="yes | head -c 20000000; echo last")
    assert text.endswith("y\nlast\n[exit status 0]")


def test_a_file_is_read_exactly_by_pages_or_by_lines(agent):
    content = "one\r\ntwo\nthree\n" + "é€😀" * 9000
    assert agent.ok("write", path="a/b.txt", content=content) == "wrote 81015 bytes to a/b.txt"
    assert pages(agent, "read", path="a/b.txt") == content
    text = agent.ok("read", path="a/b.txt", line=2, lines=2)
    assert text == "two\nthree\n\n[more follows: continue with offset=15]"
    assert "it ends sooner" in agent.ok("read", path="a/b.txt", line=9)
    assert agent.fails("read", path="/bin/sh").startswith("not_text")
    assert agent.fails("read", path="a").startswith("is_a_directory")


def test_file_tools_reach_only_what_commands_can(agent, tmp_path):
    (canary := tmp_path / "canary").write_text("private")
    agent.ok("run", command=f"ln -s {canary} way-out")
    for path in (str(canary), "way-out", "../" * 20 + str(canary)):
        assert agent.fails("read", path=path).startswith("not_found")
    assert re.match("read_only|permission", agent.fails("write", path="/usr/x", content=""))
    agent.ok("write", path="/tmp/note", content="inside")
    assert agent.ok("run", command="cat /tmp/note") == "inside\n[exit status 0]"


def test_a_listing_has_one_line_for_each_entry_and_comes_in_pages(agent):
    odd = "printf abc > $'a\\nb\\377'; mkdir d; ln -s d link"
    agent.ok("run", command=f"mkdir odd many; (cd odd; {odd}); cd many; touch $(seq 1000 1400)")
    assert agent.ok("list", path="odd") == "a\\nb\\udcff\t3\nd/\nlink -> d"
    assert agent.ok("list", path="many").endswith("[401 entries in all: continue with offset=400]")
    assert agent.ok("list", path="many", offset=400) == "1400\t0"
    agent.ok("run", command="rm -r odd many")


def test_a_patch_applies_whole_or_says_why_not(agent):
    agent.ok("write", path="app.py", content="x = 1\n")
    diff = "--- a/app.py\n+++ b/app.py\n@@ -1 +1 @@\n-x = 1\n+x = 2\n"
    assert agent.ok("patch", diff=diff) == "changed app.py"
    assert agent.fails("patch", diff=diff).startswith("patch_conflict: app.py")
    assert agent.ok("read", path="app.py") == "x = 2\n"


def test_a_blocked_host_is_reported_once_with_the_flag_for_the_user(agent):
    text = agent.fails("run", command="getent hosts blocked.invalid")
    assert "Only the user can allow it, with --allow blocked.invalid]" in text
    assert agent.ok("run", command="true") == "[exit status 0]"


def test_code_keeps_its_variables_and_gives_charts_as_images(agent):
    assert agent.ok("run_code", code="x = 21; print('hi', end=''); x * 2") == "hi\n42"
    assert "ZeroDivisionError" in agent.fails("run_code", code="x / 0")
    code = "import matplotlib.pyplot as plt; plt.plot([1, x]); plt.savefig('chart.png')"
    text, chart = agent.call("run_code", code=code).content
    assert (text.text[-9:], chart.mime_type) == ("[image 1]", "image/png")
    assert base64.b64decode(chart.data).startswith(b"\x89PNG")
    assert agent.call("read", path="chart.png").content[1].mime_type == "image/png"
    code = "for _ in range(9): display({'image/png': open('chart.png', 'rb').read()}, raw=True)"
    text, *images = agent.call("run_code", code=code).content
    assert (len(images), "the limit is 8" in text.text) == (8, True)
    result = agent.call("run_code", code="display({'image/png': 'AAAA'}, raw=True)")
    assert [part.type for part in result.content] == ["text"]
    assert "read_output" in agent.ok("run_code", code="print('x' * 50000)")
    assert "TimeoutError" in agent.fails("run_code", code="while True: pass", timeout=0.1)
    assert agent.ok("run_code", code="'x' in dir()", restart=True) == "False"


def test_a_rollback_undoes_the_changes_since_a_snapshot(agent):
    agent.ok("write", path="kept", content="before")
    assert "added kept" in agent.ok("changes").splitlines()
    assert agent.ok("snapshot").startswith("saved snapshot s1;")
    agent.ok("run", command="echo after > kept; touch new /tmp/new")
    assert agent.ok("changes", since="s1") == "changed kept\nadded new\nadded /tmp/new"
    assert "no snapshot other; it has s1" in agent.fails("rollback", snapshot="other")
    rolling = agent.begin("rollback", snapshot="s1")
    assert agent.ok("read", path="kept") == "before"
    assert not rolling.result().is_error
    assert agent.ok("changes", since="s1") == "[no changes]"
    agent.ok("write", path="later", content="")
    assert agent.ok("changes") == "[since the rollback to s1]\nadded later"
