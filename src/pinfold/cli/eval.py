"""`pinfold eval`. Only `record` and `validate` import anything that can run a program."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from pinfold import __version__
from pinfold.cli.flags import PATH, dir_option, file_option, json_flag
from pinfold.cli.messages import INTERRUPTED, report_failure, say
from pinfold.cli.progress import counting, working
from pinfold.evals.formats.bundle import Bundle, load_bundle, load_questions, seal_bundle
from pinfold.evals.formats.config import MAX_REPEATS, EvalConfig, load_config
from pinfold.evals.formats.seal import INTEGRITY
from pinfold.evals.formats.text import fault, read_file, to_json, write_file
from pinfold.spec.errors import HostError, PinfoldError, printable

if TYPE_CHECKING:
    from pinfold.evals.record.session import Recorder

_FAILED, _BROKEN_SEAL, _CONFIG, _INTERNAL = 1, 3, 4, 5
_SHOWN = 5

_count = partial(click.option, metavar="NUMBER", default=1)
_config = file_option("--config", "file", required=True, help="The TOML config.")
_reports = dir_option("--out", "-o", default="audits", show_default=True, help="Where reports go.")


class _EvalCommands(click.Group):
    """Exit code 1 must mean a failed suite and nothing else, so every other ending is caught."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except KeyboardInterrupt:
            say("interrupted")
            sys.exit(INTERRUPTED)
        except Exception as error:
            report_failure(error)
            if isinstance(error, PinfoldError):
                sys.exit({INTEGRITY: _BROKEN_SEAL, "internal": _INTERNAL}.get(error.code, _CONFIG))
            sys.exit(_CONFIG if isinstance(error, OSError) else _INTERNAL)


@click.group(cls=_EvalCommands)
def eval() -> None:
    """Record an agent's answers, seal them, and grade them offline.

    Exit codes: 0 passed, 1 failed, 2 usage, 3 broken seal, 4 config, data or target, 5 internal.

    \b
    Example:
      pinfold eval record --config eval.toml --jobs 4
      pinfold eval gate --config eval.toml
    """


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"warning: {printable(warning)}")


def _field(name: str, value: object) -> None:
    click.echo(f"{name + ':':11}{printable(str(value))}")


def _load(file: str) -> EvalConfig:
    config = load_config(file)
    _warn(config.warnings)
    return config


def _session(config: EvalConfig, out: str | None = None) -> Recorder:
    if sys.platform == "win32":
        raise HostError("running a target needs Linux or macOS; grading works here too")
    from pinfold.evals.record.session import Recorder

    return Recorder(config, out)


@eval.command()
@_config
@dir_option("--out", "-o", help="Where the bundle goes, in place of [dataset] path.")
@_count("--jobs", "-j", type=click.IntRange(1, 256), help="Attempts at once.")
@_count("--repeats", type=click.IntRange(1, MAX_REPEATS), help="Attempts for each item.")
@click.option("--resume", is_flag=True, help="Keep the answers of a run that did not finish.")
@click.option("--synthetic", is_flag=True, help="Mark the bundle as made-up data.")
@click.option("--note", metavar="TEXT", help="A remark to keep in the manifest.")
def record(file: str, out: str | None, **options: Any) -> None:
    """Put each question to the target, and seal its answers.

    \b
    Example:
      pinfold eval record --config eval.toml --jobs 4 --repeats 3
    """
    session = _session(_load(file), out)
    from pinfold.evals.record.session import Options

    _warn(session.warnings)
    for number in (signal.SIGTERM, signal.SIGHUP):  # A cancelled CI job must end the target too.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        with counting() as show:

            def progress(done: int, failed: int, total: int) -> None:
                show(done, total, "recorded" + f", {failed} failed" * bool(failed))

            done = session.record(Options(**options), progress, lambda text: _warn([text]))
    finally:
        if session.kept:
            say(f"the answers so far ({session.kept}) are kept; add --resume to go on from them")
    _warn(f"item {id}: {error}" for id, error in done.failures[:_SHOWN])
    _field("recorded", f"{done.responses} responses")
    for name, count in (("resumed", done.resumed), ("empty", done.empty)):
        if count:
            _field(name, count)
    _field("dataset", done.sha256[:12])
    _field("bundle", session.destination)


def _grade(file: str, out: str, as_json: bool, detailed: bool, summary: str | None = None) -> None:
    from pinfold.evals.grade import markdown, report, terminal

    config = _load(file)
    for path in filter(None, (out, summary)):
        report.require_outside(path, config)
    try:
        with working("Grading"):
            bundle = load_bundle(config.dataset)
            graded = report.grade(bundle, config, __version__)
    except PinfoldError as error:
        _append(summary, markdown.refusal(config.target, str(error)))
        raise
    folder = report.write_reports(graded, bundle, out)
    _append(summary, markdown.markdown(graded))
    _warn(graded["warnings"])
    if as_json:
        click.echo(to_json(graded, 1), nl=False)
    else:
        for line, verdict in terminal.lines(graded, detailed):
            click.secho(line, fg={"PASS": "green", "FAIL": "red"}.get(verdict))
        _field("report", os.path.join(folder, "report.html"))
    sys.exit(0 if graded["verdict"] == "PASS" else _FAILED)


def _append(path: str | None, text: str) -> None:
    if path:
        with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text + "\n")


@eval.command()
@_config
@_reports
@json_flag
def audit(file: str, out: str, as_json: bool) -> None:
    """Grade a recording, and list each item that fell short.

    \b
    Example:
      pinfold eval audit --config eval.toml
    """
    _grade(file, out, as_json, detailed=True)


@eval.command()
@_config
@_reports
@json_flag
@file_option("--summary-file", help="Append the Markdown report to this file.")
def gate(file: str, out: str, as_json: bool, summary_file: str | None) -> None:
    """Grade a recording for CI. It runs nothing, and needs no network and no secret.

    \b
    Example:
      pinfold eval gate --config eval.toml --summary-file "$GITHUB_STEP_SUMMARY"
    """
    _grade(file, out, as_json, detailed=False, summary=summary_file)


@eval.command()
@_config
@file_option("--out", "-o", help="Where it goes, in place of [baseline] path.")
def baseline(file: str, out: str | None) -> None:
    """Keep a recording's scores, to compare later ones with.

    \b
    Example:
      pinfold eval baseline --config eval.toml
    """
    from pinfold.evals.grade import report
    from pinfold.evals.grade.baseline import baseline_record
    from pinfold.evals.grade.suites import score_suites

    config = _load(file)
    if not (path := out or config.baseline):
        raise click.UsageError("give --out, or set [baseline] path in the config")
    report.require_outside(path, config)
    if os.path.exists(path) and (old := read_file(path)).strip() and b'-baseline"' not in old:
        raise fault(path, "it is not a baseline, so it will not be replaced")
    bundle = load_bundle(config.dataset)
    failing = [s["suite"] for s in score_suites(bundle, config) if s["verdict"] == "FAIL"]
    _warn([*bundle.warnings, *(f"this recording fails {name}" for name in failing)])
    write_file(path, to_json(baseline_record(bundle, config), 1))
    _field("dataset", bundle.sha256[:12])
    _field("baseline", path)


def _describe(bundle: Bundle, as_json: bool) -> None:
    facts = {
        "dataset": bundle.sha256[:12],
        "items": len(bundle.items),
        "sources": len(bundle.sources),
        "responses": sum(map(len, (bundle.attempts or {}).values())),
    }
    if as_json:
        questions = [item.fields() for item in bundle.items]
        click.echo(to_json(facts | {"questions": questions}, 1), nl=False)
    else:
        for name, value in facts.items():
            _field(name, value)


@eval.command()
@click.argument("folder", metavar="DIR", type=PATH)
def seal(folder: str) -> None:
    """Write the checksums of a bundle that you made or edited.

    \b
    Example:
      pinfold eval seal questions/
    """
    bundle = seal_bundle(folder)
    _warn(bundle.warnings)
    _describe(bundle, False)


@eval.command()
@click.argument("path", type=PATH, required=False)
@file_option("--config", "file", help="Check a config and its questions instead.")
@file_option("--sources", help="The sources that a plain question file refers to.")
@json_flag
def validate(path: str | None, file: str | None, sources: str | None, as_json: bool) -> None:
    """Check a bundle, a question file or a config.

    The target is not run.

    \b
    Example:
      pinfold eval validate questions.csv --json
      pinfold eval validate --config eval.toml
    """
    if bool(path) == bool(file) or (sources and file):
        raise click.UsageError("give a PATH, with --sources if it needs them, or --config")
    config = _load(file) if file else None
    if config and config.adapter.values:
        session = _session(config)
        bundle, warnings = session.questions, session.warnings
    else:
        bundle = load_bundle(config.dataset) if config else load_questions(str(path), sources)
        warnings = bundle.warnings
    _warn(warnings)
    if config:
        from pinfold.evals.grade.suites import require_scorable

        require_scorable(bundle, config)
    _describe(bundle, as_json)
