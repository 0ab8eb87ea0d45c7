"""A folder with a config, questions and a target, and ways to record and grade it."""

import json
import subprocess
import sys

from pinfold.evals.formats.bundle import load_bundle, seal_bundle
from pinfold.evals.formats.config import load_config
from pinfold.evals.grade.report import grade
from pinfold.evals.record.session import Options, Recorder


def toml(value):
    if isinstance(value, dict):
        pairs = (f"{json.dumps(k)} = {toml(v)}" for k, v in value.items() if v is not None)
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value)


def question(id="q", **fields):
    return {
        "id": id,
        "lang": "en",
        "behavior": "answer",
        "prompt": f"Ask {id}",
        "expected": "yes",
    } | fields


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def command(folder, *arguments):
    argv = [sys.executable, "-m", "pinfold", "eval", *arguments]
    return subprocess.run(argv, cwd=folder, capture_output=True, text=True)


class Project:
    def __init__(self, folder):
        self.folder, self.file, self.dataset = folder, folder / "eval.toml", folder / "recorded"

    def configure(self, **tables):
        base = {
            "target": {"name": "demo"},
            "dataset": {"path": "recorded"},
            "suites": {"smoke": {}},
        }
        self.file.write_text("".join(f"{k} = {toml(v)}\n" for k, v in (base | tables).items()))
        return load_config(str(self.file))

    def session(self, items=None, **adapter):
        write_lines(self.folder / "questions.jsonl", items or [question()])
        return Recorder(self.configure(adapter={"questions": "questions.jsonl"} | adapter))

    def record(self, items=None, options=None, **adapter):
        self.session(items, **adapter).record(options or Options())
        return load_bundle(str(self.dataset))

    def bundle(self, rows, sources=(), name="recorded"):
        """Seal items that carry their own `response`."""
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        items = [{k: v for k, v in row.items() if k != "response"} for row in rows]
        write_lines(folder / "items.jsonl", items)
        write_lines(
            folder / "responses.jsonl", [{k: r[k] for k in ("id", "response")} for r in rows]
        )
        write_lines(folder / "sources.jsonl", sources)
        files = {role: f"{role}.jsonl" for role in ("items", "responses", "sources")}
        manifest = {"format": "plumbline-bundle", "format_version": 1, "files": files}
        write_lines(folder / "manifest.json", [manifest])
        return seal_bundle(str(folder))

    def grade(self, **tables):
        return grade(load_bundle(str(self.dataset)), self.configure(**tables), "test")

    def run(self, verb, *arguments):
        return command(self.folder, verb, "--config", "eval.toml", *arguments)
