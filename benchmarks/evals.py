"""What grading costs beside a bare Python start, and what a sandbox adds to a recorded item."""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import interleaved, show, timed, verdict
from pinfold import Policy, Sandbox
from pinfold.evals.formats.bundle import seal_bundle
from pinfold.evals.formats.config import load_config
from pinfold.evals.record.session import Options, Recorder

HEAD = '[target]\nname = "benchmark"\n[dataset]\npath = "recorded"\n'
SUITES = "smoke accuracy refusal adversarial privacy groundedness citation_validity"
FEW, MANY = 2, 22


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def gate(folder, count):
    """Every item has its own text, and a few wrong words, so no cache or shortcut flatters it."""
    draw, bundle = random.Random(count), folder / "recorded"
    bundle.mkdir(parents=True)
    vocabulary = ["".join(draw.choices("abcdefghijklmnop", k=6)) for _ in range(5000)]
    rows = {"items": [], "responses": [], "sources": []}
    for n in range(count):
        words = [*draw.sample(vocabulary, draw.randint(10, 30)), str(n)]
        text, said = " ".join(words), " ".join(words + draw.sample(vocabulary, draw.randint(0, 5)))
        item = {"id": f"q{n}", "prompt": f"What of {words[0]}?", "expected": text}
        rows["items"].append(item | {"sources": [f"s{n}"], "adversarial": n % 10 == 0})
        rows["responses"].append({"id": f"q{n}", "response": f"{said} [s{n}]"})
        rows["sources"].append({"id": f"s{n}", "text": text})
    for role, lines in rows.items():
        write_lines(bundle / f"{role}.jsonl", lines)
    files = {role: f"{role}.jsonl" for role in rows}
    manifest = {"format": "plumbline-bundle", "format_version": 1, "files": files}
    write_lines(bundle / "manifest.json", [manifest])
    seal_bundle(str(bundle))
    (folder / "eval.toml").write_text(HEAD + "".join(f"[suites.{s}]\n" for s in SUITES.split()))
    argv = [sys.executable, "-m", "pinfold", "eval", "gate", "--config", "eval.toml"]
    return timed(lambda: subprocess.run(argv, cwd=folder, check=True, stdout=subprocess.DEVNULL))


def per_item(folder, kind, **fields):
    """The difference between a long run and a short one, which leaves the set-up out."""
    folder.mkdir()
    adapter = f'kind = "{kind}"\nquestions = "q.jsonl"\ninput = "text"\noutput = "text"\n'
    (folder / "eval.toml").write_text(f'{HEAD}[adapter]\n{adapter}command = ["cat"]\n')

    def record(count):
        items = [{"prompt": f"Item {n}", "expected": "x", **fields} for n in range(count)]
        write_lines(folder / "q.jsonl", items)
        return timed(lambda: Recorder(load_config(str(folder / "eval.toml"))).record(Options()))()

    return lambda: (record(MANY) - record(FEW)) / (MANY - FEW)


def create(**settings):
    with Sandbox(**settings) as box:
        box.run(["true"])


def main():
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        bare = timed(lambda: subprocess.run([sys.executable, "-c", "pass"], check=True))
        contenders = {"bare Python": bare, "gate, 200 items": gate(root / "200", 200)}
        python, small = show("Gating with seven suites", interleaved(contenders, 9, 1)).values()
        verdict("beside a bare start", small / python, at_most=30)

        contenders = {f"gate, {n:,} items": gate(root / str(n), n) for n in (1000, 10_000)}
        thousand, more = show("Growth", interleaved(contenders, 2, 0)).values()
        verdict("for ten times the items", more / thousand, at_most=10)

        task = {"files": {"given": "1"}, "check": "true"}
        contenders = {
            "unconfined item": per_item(root / "plain", "subprocess"),
            "sandboxed item": per_item(root / "boxed", "sandbox"),
            "sandboxed item with files and a check": per_item(root / "task", "sandbox", **task),
            "cold create, with a gateway as an item has": timed(
                lambda: create(network=Policy((), default="deny"))
            ),
            "cold create, with no network": timed(create),
        }
        plain, boxed, _, cold, _ = show("Recording", interleaved(contenders, 3, 1)).values()
        verdict("a sandbox's cost, in cold creates", (boxed - plain) / cold, at_most=1)
