"""What the real Jedi and Pyright make of a user's program."""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import jedi
import pytest

from tests.support import need_program

# In each program, | is the cursor. Beside it is a name that must be offered there.
BLOCKING = {
    'Sandbox().run("x").|': "exit_code",
    'with Sandbox() as box:\n    box.start("x").wait().|': "exit_code",
    "Sandbox().fork().files.list()[0].|": "is_dir",
    'for piece in Sandbox().start("x"):\n    piece.|': "data",
    'Sandbox().run_code("x").results[0].|': "png",
    "Sandbox().network_policy().|": "rules",
    'Pool(1).acquire().run("x").|': "exit_code",
    'connect().sandbox().run("x").|': "exit_code",
}
AWAITING = {
    'async with AsyncSandbox() as box:\n        (await box.run("x")).|': "exit_code",
    '(await (await AsyncSandbox()).run("x")).|': "exit_code",
    '(await (await AsyncSandbox().start("x")).wait()).|': "exit_code",
    '(await AsyncSandbox().files.stat("x")).|': "is_dir",
    '(await AsyncSandbox().run_code("x")).|': "state_lost",
    'async with connect().aio.sandbox() as box:\n        (await box.run("x")).|': "exit_code",
}
TOP = "from pinfold import AsyncSandbox, Pool, Sandbox, connect\n"
PROGRAMS = {TOP + text: name for text, name in BLOCKING.items()}
PROGRAMS |= {f"{TOP}async def main():\n    {text}": name for text, name in AWAITING.items()}


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(jedi.settings, "cache_directory", str(tmp_path))
    here, project = jedi.InterpreterEnvironment(), jedi.Project(tmp_path)
    return lambda text: jedi.Script(text.removesuffix("|"), environment=here, project=project)


def test_jedi_completes(script):
    offered = {text: {each.name for each in script(text).complete()} for text in PROGRAMS}
    assert [text for text, name in PROGRAMS.items() if name not in offered[text]] == []


def test_jedi_shows_a_blocking_methods_arguments_and_its_docstring(script):
    [found] = script(f"{TOP}Sandbox().start(").get_signatures()
    assert found.to_string().endswith("-> Process")
    assert "timeout" in [each.name for each in found.params]
    assert "Returns:" in found.docstring()


class LanguageServer:
    """Pyright, as an editor talks to it. Its package has the whole program, which Node runs."""

    def __init__(self, process):
        self._process, self._asked = process, 0

    def tell(self, **message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self._process.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self._process.stdin.flush()

    def until(self, wanted):
        while True:
            headers = b"".join(iter(self._process.stdout.readline, b"\r\n"))
            message = json.loads(self._process.stdout.read(int(headers.split()[1])))
            if wanted(message):
                return message

    def ask(self, method, **params):
        self._asked += 1
        self.tell(id=self._asked, method=method, params=params)
        return self.until(lambda m: m.get("id") == self._asked and "method" not in m)["result"]

    def open(self, path, text):
        document = {"uri": path.as_uri(), "languageId": "python", "version": 1, "text": text}
        self.tell(method="textDocument/didOpen", params={"textDocument": document})
        return {"uri": document["uri"]}


@pytest.fixture(scope="module")
def pyright(tmp_path_factory):
    root, venv = tmp_path_factory.mktemp("editor"), Path(sys.prefix)
    config = {"venvPath": str(venv.parent), "venv": venv.name}
    (root / "pyrightconfig.json").write_text(json.dumps(config))
    program = metadata.distribution("pyright").locate_file("pyright/dist/langserver.index.js")
    command, pipe = [need_program("node"), program, "--stdio"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as process:
        try:
            server = LanguageServer(process)
            folders = [{"uri": root.as_uri(), "name": "editor"}]
            server.ask("initialize", processId=None, capabilities={}, workspaceFolders=folders)
            server.tell(method="initialized", params={})
            server.tell(method="workspace/didChangeConfiguration", params={"settings": {}})
            yield server, root
        finally:
            process.kill()


def test_pyright_completes(pyright):
    server, root = pyright
    for number, (text, name) in enumerate(PROGRAMS.items()):
        document, lines = server.open(root / f"{number}.py", text[:-1]), text.splitlines()
        cursor = {"line": len(lines) - 1, "character": len(lines[-1]) - 1}
        found = server.ask("textDocument/completion", textDocument=document, position=cursor)
        assert name in [item["label"] for item in found["items"]], text
        server.tell(method="textDocument/didClose", params={"textDocument": document})


def test_pyright_accepts_a_right_program_and_finds_each_mistake(pyright):
    server, root = pyright
    right = [
        "import pinfold",
        'box: pinfold.Sandbox = pinfold.Sandbox(".", memory="1g", allow=["a.test"])',
        "box = pinfold.Pool(1).acquire()",
        "box = pinfold.connect().sandbox(timeout=60)",
        'process: pinfold.Process = box.start(["ls"], stdin=True)',
        "remote = pinfold.connect().sandbox(); remote.rollback(remote.snapshot())",
        'pinfold.Sandbox(network=pinfold.Policy([pinfold.Rule("allow", "a.test")]))',
        'pinfold.Vault([pinfold.Credential("a", "b")], [pinfold.Binding("c", ["a.test"])])',
        "code: int = process.wait(timeout=1).exit_code",
    ]
    wrong = ["pinfold.Sandbx", "pinfold.Sandbox(memroy=1)", 'box.run("x").exit_cod', "box.run(1)"]
    uri = server.open(root / "checked.py", "\n".join([*right, *wrong]))["uri"]
    found = server.until(
        lambda m: (p := m.get("params", {})).get("uri") == uri and p["diagnostics"]
    )
    errors = [each for each in found["params"]["diagnostics"] if each["severity"] == 1]
    lines = {each["range"]["start"]["line"] - len(right) for each in errors}
    assert lines == set(range(len(wrong))), errors
