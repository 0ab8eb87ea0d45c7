"""A format's version cannot change, and no format can be added, without a fixture of it."""

import ast
import json
import marshal
import re
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pinfold
from tests.upgrade.make import HERE

SOURCE = Path(pinfold.__file__).parent

# For each module that declares a version: the file that has it in a fixture, and its keys there.
STATE = {
    "host/state.py": (r"format", []),
    "images/layout.py": (r"images/images/\w+", ["format"]),
    "backends/local/snapshots.py": (r"snapshots/\w+/snapshot\.json", ["format"]),
}
NAMED = {
    "backends/named/store.py": r"sandboxes/\w+/sandbox\.json",
    "api/docker/records.py": r"docker/\w+/\w+/record\.json",
    "rootfs/reviews.py": r"reviews/\w+/review\.json",
}
EVALS = {
    "evals/formats/bundle.py": ("recorded/manifest.json", ["format_version"]),
    "evals/formats/attempts.py": ("recorded/manifest.json", ["recording", "attempts_version"]),
    "evals/formats/seal.py": ("recorded/checksums.json", ["format_version"]),
    "evals/record/journal.py": ("stopped.partial/journal.jsonl", ["format_version"]),
    "evals/grade/baseline.py": ("baseline.json", ["format_version"]),
    "evals/grade/report.py": ("report.json", ["format_version"]),
    "evals/grade/lexical.py": ("report.json", ["provenance", "judge", "version"]),
}
MIGRATIONS = "service/records/migrations/versions"
WITHOUT_FIXTURE = {
    "build/builder.py": "it is hashed into the cache's keys, so another version only misses",
    "backends/named/rpc.py": "a daemon of another version is refused",
    "network/questions.py": "a question ends with the process that asks it",
    "host/wire.py": "a keeper of another version is refused",
    "protocol/__init__.py": "a keeper of another version is refused",
}


def declared():
    """Each constant named FORMAT or VERSION, `"format_version": N`, and migration's revision."""
    for path in SOURCE.rglob("*.py"):
        text, module = path.read_text(), str(path.relative_to(SOURCE))
        if not re.search("FORMAT|VERSION|format_version|revision", text):
            continue
        for node in ast.walk(ast.parse(text)):
            match node:
                case ast.Assign([ast.Name("revision")], ast.Constant(str(version))):
                    yield MIGRATIONS, int(version)
                case ast.Assign([ast.Name(name)], ast.Constant(int(version))):
                    if name.endswith(("FORMAT", "VERSION")):
                        yield module, version
                case ast.Dict(keys, values):
                    for pair in zip(keys, values, strict=True):
                        match pair:
                            case ast.Constant("format" | "format_version"), ast.Constant(int(n)):
                                yield module, n


def dig(text, keys):
    value, _ = json.JSONDecoder().raw_decode(text)
    for key in keys:
        value = value[key]
    return value


def in_fixtures(scratch):
    for folder in HERE.glob("evals-*"):
        for module, (file, keys) in EVALS.items():
            yield module, dig((folder / file).read_text(), keys)
    for folder in HERE.glob("running-*"):
        manifest = json.loads((folder / "manifest.json").read_text())
        yield "backends/local/manifest.py", manifest["format"]
        yield "service/managed/sandbox.py", dig(manifest["server"]["note"], ["format"])
        yield "trees/index.py", marshal.loads((folder / "root.index").read_bytes())[0]
    for record in HERE.glob("checkpoint-*.json"):  # The rest of one fits only the CPU that made it.
        yield "backends/local/checkpoints.py", json.loads(record.read_text())["format"]
    for log in HERE.glob("network-log-*"):
        yield "service/node/network_logs.py", dig(log.read_text(), ["format"])
    for script in HERE.glob("records-*.sql"):
        with closing(sqlite3.connect(":memory:")) as db:
            db.executescript(script.read_text())
            yield MIGRATIONS, int(db.execute("SELECT * FROM alembic_version").fetchone()[0])
    for archive in (*HERE.glob("named-*.tar.gz"), *HERE.glob("docker-*.tar.gz")):
        with tarfile.open(archive) as tar:
            for module, pattern in NAMED.items():
                for name in filter(re.compile(rf"\./{pattern}").fullmatch, tar.getnames()):
                    yield module, json.load(tar.extractfile(name))["format"]
    for archive in HERE.glob("store-*.tar.gz"):
        with tarfile.open(archive) as tar:
            for name in filter(re.compile(r"\./recipes/\w+/info").fullmatch, tar.getnames()):
                yield "images/recipes.py", json.load(tar.extractfile(name))["format"]
    for archive in HERE.glob("state-*.tar.gz"):
        with tarfile.open(archive) as tar:
            for module, (pattern, keys) in STATE.items():
                for name in filter(re.compile(rf"\./{pattern}").fullmatch, tar.getnames()):
                    yield module, dig(tar.extractfile(name).read().decode(), keys)
            (scratch / archive.name).write_bytes(tar.extractfile("./server/records.db").read())
        with closing(sqlite3.connect(scratch / archive.name)) as db:
            yield MIGRATIONS, int(db.execute("SELECT * FROM alembic_version").fetchone()[0])


def test_every_version_of_every_format_has_a_fixture(tmp_path):
    newest = dict(sorted(declared()))
    assert newest.keys() >= WITHOUT_FIXTURE.keys()
    wanted = {
        (module, version)
        for module in newest.keys() - WITHOUT_FIXTURE.keys()
        for version in range(1, newest[module] + 1)
    }
    assert set(in_fixtures(tmp_path)) == wanted, "tests/upgrade/make.py says how to add one"
