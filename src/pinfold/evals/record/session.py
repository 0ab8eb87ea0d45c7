"""One recording, from a config to a sealed bundle."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from queue import SimpleQueue
from typing import Any, NamedTuple

from pinfold import __version__
from pinfold.evals.formats import attempts
from pinfold.evals.formats.attempts import Attempt
from pinfold.evals.formats.bundle import FORMAT, MANIFEST, Bundle, load_questions
from pinfold.evals.formats.config import EvalConfig
from pinfold.evals.formats.items import Item
from pinfold.evals.formats.payload import is_beneath
from pinfold.evals.formats.table import Table
from pinfold.evals.formats.text import digest, fault, quoted, to_json
from pinfold.evals.record.adapter import KINDS, Adapter, TargetError
from pinfold.evals.record.journal import Journal, Key
from pinfold.spec.errors import HostError


class Options(NamedTuple):
    jobs: int = 1
    repeats: int = 1
    resume: bool = False
    synthetic: bool = False
    note: str | None = None


class Recorded(NamedTuple):
    sha256: str
    responses: int
    empty: int
    resumed: int
    failures: list[tuple[str, str]]  # An item's id, and its error.


def make_adapter(table: Table) -> Adapter:
    """Each kind is imported only when it is used, so `subprocess` brings in no network code."""
    if not table.values:
        raise table.fault("is missing, and recording needs it")
    kind = table.choice("kind", KINDS)
    if "shell" in table.values:
        raise table.fault("has no shell option, so that no prompt can become a command")
    if kind == "subprocess":
        from pinfold.evals.record.program import ProgramAdapter

        return ProgramAdapter(table)
    if kind == "http_json":
        from pinfold.evals.record.endpoint import EndpointAdapter

        return EndpointAdapter(table)
    if sys.platform != "linux":
        raise HostError("the sandbox adapter needs Linux")
    from pinfold.evals.record.sandboxed import SandboxAdapter

    return SandboxAdapter(table)


class Recorder:
    """Making one checks all that can be checked without running or changing anything."""

    def __init__(self, config: EvalConfig, out: str | None = None) -> None:
        table, self.destination = config.adapter, out or config.dataset
        self._adapter = make_adapter(table)
        asked = table.path("questions") or table.text("questions")
        self.questions = load_questions(asked, table.path("sources"))
        count, most = len(self.questions.items), self._adapter.pace.max_items
        if count > most:
            raise table.fault(f"there are {count:,} questions, and max_items is {most:,}; raise it")
        for name, path in (("questions", asked), ("baseline", config.baseline)):
            if path and (is_beneath(path, self.destination) or is_beneath(self.destination, path)):
                raise fault(self.destination, f"a recording there would overwrite the {name}")
        self._adapter.accept(self.questions.items, [asked, self.destination])
        self.warnings = [*self.questions.warnings, *self._adapter.templates.warnings]
        self.kept = 0  # After a failure: how many answers `--resume` would not ask for again.

    def record(
        self,
        options: Options,
        progress: Callable[[int, int, int], None] = lambda done, failed, total: None,
        warn: Callable[[str], None] = lambda message: None,
    ) -> Recorded:
        journal = Journal(self.destination)
        try:
            if journal.kept and not options.resume:
                warn(f"starting over; --resume would have kept {journal.kept} earlier answers")
            journal.set_aside()
            with closing(self._adapter):
                return self._record(journal, options, progress)
        finally:
            self.kept = journal.kept
            journal.close()

    def _record(
        self, journal: Journal, options: Options, progress: Callable[[int, int, int], None]
    ) -> Recorded:
        adapter, items = self._adapter, self.questions.items
        work = {(item.id, n): item for n in range(1, options.repeats + 1) for item in items}
        progress(0, 0, len(work))
        adapter.start(options.jobs, len(work))
        described = adapter.describe()
        # Bounds stay out of it: raising a timeout is the usual way to get past a failure.
        target = digest({key: value for key, value in described.items() if key != "call"})
        identity = {"questions": self.questions.questions_sha256(), "target": target}
        done = journal.begin(identity | {"repeats": options.repeats}, options.resume)
        resumed, failed = len(done), sum(bool(attempt.cause) for attempt in done.values())
        pending = [(key, item) for key, item in work.items() if key not in done]
        with closing(_ask_all(adapter, pending, options.jobs)) as results:
            for key, attempt in results:
                if attempt.cause and adapter.pace.on_error == "abort":
                    raise TargetError(f"item {quoted(key[0])}: {attempt.error}", attempt.cause)
                journal.add(key, attempt)
                done[key], failed = attempt, failed + bool(attempt.cause)
                progress(len(done), failed, len(work))
        empty = sum(not attempt.response.strip() for attempt in done.values())
        sha256 = journal.publish(_files(self.questions, done, described, options))
        failures = [(key[0], str(done[key].error)) for key in work if done[key].cause]
        return Recorded(sha256, len(done), empty, resumed, failures)


class Throttle:
    """Spaces out the starts of attempts, over all jobs together."""

    def __init__(self, interval: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._interval, self._clock, self._next = interval, clock, clock()
        self._lock = threading.Lock()

    def delay(self) -> float:
        """Book the next start, and give the seconds until it."""
        with self._lock:
            now = self._clock()
            start = max(now, self._next)
            self._next = start + self._interval
            return start - now


def _ask(adapter: Adapter, item: Item) -> Attempt:
    started = time.monotonic()
    try:
        attempt = adapter.ask(item)
    except TargetError as error:
        attempt = Attempt(cause=error.code, error=str(error))
    return attempt._replace(seconds=round(time.monotonic() - started, 3))


def _ask_all(
    adapter: Adapter, work: Sequence[tuple[Key, Item]], jobs: int
) -> Generator[tuple[Key, Attempt]]:
    """Results as they come. Closing this early ends whatever is still running."""
    results: SimpleQueue[tuple[Key, Attempt] | BaseException] = SimpleQueue()
    pending, throttle = deque(work), Throttle(adapter.pace.min_interval_seconds)
    stop = threading.Event()

    def worker() -> None:
        while True:
            try:
                key, item = pending.popleft()
            except IndexError:
                return
            if stop.wait(throttle.delay()):
                return
            try:
                results.put((key, attempt := _ask(adapter, item)))
                if attempt.cause and adapter.pace.on_error == "abort":
                    stop.set()
            except BaseException as error:
                stop.set()
                results.put(error)

    threads = [threading.Thread(target=worker, daemon=True) for _ in work[:jobs]]
    try:
        for thread in threads:
            thread.start()
        for _ in work:
            if isinstance(result := results.get(), BaseException):
                raise result
            yield result
    finally:
        stop.set()
        adapter.interrupt()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


def _files(
    questions: Bundle, done: Mapping[Key, Attempt], adapter: dict[str, Any], options: Options
) -> dict[str, bytes]:
    """In the questions' order, whichever order the answers came in."""
    items, evidence = questions.items, []
    for item in items:
        for number in range(1, options.repeats + 1):
            fields = {"id": item.id, "attempt": number, **done[item.id, number].fields()}
            evidence.append({k: v for k, v in fields.items() if k != "response" or number > 1})
    rows = {
        "items": [item.fields() for item in items],
        "responses": [{"id": item.id, "response": done[item.id, 1].response} for item in items],
        "sources": [
            {k: v for k, v in s._asdict().items() if v} for s in questions.sources.values()
        ],
        "attempts": evidence,
    }
    names = {role: f"{role}.jsonl" for role in rows if rows[role]}
    files = {name: b"".join(map(to_json, rows[role])) for role, name in names.items()}
    given = questions.manifest
    if questions.interface is not None:
        names["interface"] = "interface" + os.path.splitext(given["files"]["interface"])[1]
        files[names["interface"]] = questions.interface
    about: dict[str, Any] = {
        key: given[key] for key in ("name", "version", "description") if key in given
    }
    recording = {
        "mode": "live",
        "recorded_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "harness_version": f"pinfold {__version__}",
        "adapter": adapter,
        "questions": {
            "name": given.get("name"),
            "version": given.get("version"),
            "sha256": questions.sha256,
            "items": len(items),
        },
        "repeats": options.repeats,
        "attempts_version": attempts.VERSION,
        "responses_recorded": len(done),
        "responses_recorded_empty": [i.id for i in items if not done[i.id, 1].response.strip()],
        "note": options.note,
    }
    synthetic = options.synthetic or bool(given.get("synthetic"))
    manifest = {**FORMAT, **about, "synthetic": synthetic, "files": names, "recording": recording}
    return files | {MANIFEST: to_json(manifest, 2)}
