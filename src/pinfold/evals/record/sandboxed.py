"""The `sandbox` adapter: set up once, then give each attempt a fresh fork."""

from __future__ import annotations

import hashlib
import os
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pinfold.backends.local.snapshots import Snapshot
from pinfold.client.blocking import Process, Sandbox
from pinfold.evals.formats import payload
from pinfold.evals.formats.attempts import Attempt
from pinfold.evals.formats.items import Item
from pinfold.evals.formats.payload import File
from pinfold.evals.formats.table import Table
from pinfold.evals.formats.text import digest, quoted
from pinfold.evals.record.adapter import Adapter, TargetError
from pinfold.evals.record.call import KEPT_STDERR, KEYS, Call, Ending
from pinfold.evals.record.forks import Forks
from pinfold.evals.record.templates import Fixed, fill, looks_secret, placeholders
from pinfold.spec.errors import FileError, InvalidError, PinfoldError, StateError, printable
from pinfold.spec.network import Policy
from pinfold.spec.sandbox import make_spec
from pinfold.spec.settings import EVAL, has_allowlist, having

_SINGLE = [row.name for row in having(EVAL) if row.arity == "one"]
_LISTS = [row.name for row in having(EVAL) if row.arity == "many"]
_OWN_KEYS = (
    "image",
    "setup",
    "setup_allow",
    "setup_timeout_seconds",
    "check_timeout_seconds",
)
_LONGEST = 86_400
_MAX_CHANGES = 100_000
_MAX_DESTINATIONS = 1000
_CHECK_OUTPUT = 4000


class SandboxAdapter(Adapter):
    def __init__(self, table: Table) -> None:
        super().__init__(table.only(*KEYS, *_SINGLE, *_LISTS, *_OWN_KEYS))
        self._call = Call(self, longest=_LONGEST)
        self._setup = self._read_setup()
        self._setup_timeout = table.number("setup_timeout_seconds", 900, 0.1, _LONGEST)
        self._check_timeout = table.number("check_timeout_seconds", 60, 0.1, _LONGEST)
        self._image = table.text("image", "host")
        self._settings = {key: table.values[key] for key in _SINGLE if key in table.values}
        self._settings |= {key: table.strings(key) for key in _LISTS}
        allow = [*self._settings["allow"], *table.strings("setup_allow")]
        self._setup_settings = _logged(self._settings | {"image": self._image, "allow": allow})
        try:
            make_spec(**self._setup_settings)
        except InvalidError as error:
            raise table.fault(str(error)) from None
        self.templates.warnings += [
            f"the agent can read env.{printable(name)}; with secrets it could use it unseen"
            for name in filter(looks_secret, self._call.env)
        ]
        self._workdir = table.path("workdir")
        if self._workdir and not os.path.isdir(self._workdir):
            raise table.fault(f"workdir {quoted(self._workdir)} is not a directory")
        self._files: dict[str, File] = {}
        self._forks: Forks | None = None
        self._snapshot: Snapshot | None = None

    def _read_setup(self) -> list[str | list[str]]:
        given = self.table.values.get("setup", [])
        steps = given if isinstance(given, list) else [given]
        for step in steps:
            words = step if isinstance(step, list) else [step]
            if not words or not all(isinstance(word, str) for word in words):
                raise self.table.fault("setup must be a shell command, or a list of commands")
            if any(map(placeholders, words)):
                raise self.table.fault("setup runs once for all items, so it has no placeholders")
        return steps

    def accept(self, items: Sequence[Item], private: Sequence[str]) -> None:
        self._private = private
        if self._workdir:
            for path in private:
                if payload.is_beneath(path, self._workdir):
                    why = f"workdir holds {quoted(path)}, which the agent must not see"
                    raise self.table.fault(f"{why}; give the agent a directory of its own")
            self._files = payload.read_folder(self._workdir)
        copied = {file.data for file in self._files.values() if file.data.strip()}
        for item in items:
            for path, file in payload.unpack(item.check_files, item.id).items():
                if file.data in copied:
                    why = f"workdir has a copy of {quoted(path)}, a check file of {quoted(item.id)}"
                    self.templates.warnings.append(why)

    def start(self, jobs: int, attempts: int) -> None:
        self._forks = Forks(jobs)
        env = {
            name: value.value if isinstance(value, Fixed) else value
            for name, value in self._call.env.items()
            if isinstance(value, Fixed) or not placeholders(value)
        }
        with Sandbox(**self._setup_settings) as box:
            self._require_unseen(box)
            _put(box, self._files)
            for step in self._setup:
                result = box.run(step, env=env, timeout=self._setup_timeout)
                if not result.ok:
                    how = f"exited {result.exit_code}" if result.cause == "exited" else result.cause
                    said = printable(self.excerpt(result.stdout_bytes + result.stderr_bytes))
                    denied = sorted({e.host for e in box.network_log() if not e.allowed})
                    hint = f"; setup_allow lacks {quoted(denied)}" if denied else ""
                    raise TargetError(f"setup {quoted(step)} failed ({how}): {said}{hint}", "setup")
            self._program_sha256 = self._hash_program(box, env)
            self._snapshot = snapshot = box.snapshot("eval-setup")
        settings = _logged(self._settings)
        self._forks.supply(lambda: Sandbox(snapshot=snapshot, **settings), attempts)

    def _require_unseen(self, box: Sandbox) -> None:
        """With no image, the sandbox sees the host's system folders, and /usr/src is one."""
        for path in map(os.path.realpath, self._private if self._image == "host" else ()):
            with suppress(FileError):
                if os.path.exists(path) and box.rootfs.exists(path):
                    why = f"the sandbox can read {quoted(path)}; move it, or name an image"
                    raise self.table.fault(why)

    def _hash_program(self, box: Sandbox, env: Mapping[str, str]) -> str | None:
        """None for a program that each item brings, or in an image with no shell to find it."""
        name = self._call.command[0]
        if "/" not in name:
            # Not `command -v`, which names a shell's own builtin in place of the file.
            search = 'IFS=:; for d in $PATH; do [ -f "$d/$1" ] && [ -x "$d/$1" ] && break; d=; done'
            argv = ["sh", "-c", f'{search}; echo "$d"', "sh", name]
            if not (found := box.run(argv, env=env, timeout=60)).ok:
                return None
            if not (folder := found.stdout.strip()):
                raise self.table.fault(f"the program {quoted(name)} is not on the sandbox's PATH")
            name = os.path.join(folder, name)
        hashed = hashlib.sha256()
        try:
            for piece in box.rootfs.stream(os.path.join(box.workspace, name)):
                hashed.update(piece)
        except FileError:
            return None
        return hashed.hexdigest()

    def describe(self) -> dict[str, Any]:
        setup = [self.templates.scrub(s, True) if isinstance(s, str) else s for s in self._setup]
        files = {path: hashlib.sha256(file.data).hexdigest() for path, file in self._files.items()}
        image = self._snapshot.image if self._snapshot else None
        described = self._call.describe(
            "sandbox", list(self._call.env), image=self._image, setup=setup, **self._settings
        )
        described["call"]["bounds"]["check_timeout_seconds"] = self._check_timeout
        return described | {
            "program_sha256": self._program_sha256,
            "image_sha256": image and image.removeprefix("sha256:"),
            "workdir_sha256": digest(files),
            "program_hash_note": "System files and what setup fetches are not hashed.",
        }

    def ask(self, item: Item) -> Attempt:
        assert self._forks
        with self._forks.using(self._forks.take()) as box:
            if not item.files:
                return self._attempt(box, item)
            try:
                _put(box, payload.unpack(item.files, item.id))
            except FileError as error:
                raise TargetError(f"its files could not be written: {error}", error.code) from None
            # In a fork they are there from the start, and so are not listed as changes.
            inner = box.fork()
        with self._forks.using(inner):
            return self._attempt(inner, item)

    def _attempt(self, box: Sandbox, item: Item) -> Attempt:
        try:
            attempt = self._observe(box, item)
        except (StateError, FileError) as error:
            why = "the sandbox could not be examined"
            attempt = Attempt(cause=error.code, error=f"{why}: {error}", incomplete=why)
        return _with_network(attempt, box)

    def _observe(self, box: Sandbox, item: Item) -> Attempt:
        try:
            ending = self._run(box, item)
            attempt = Attempt(self._call.answer(ending, may_be_silent=bool(item.check)))
        except TargetError as error:
            attempt = Attempt(cause=error.code, error=str(error))
        # What the agent left running must not change a file between the listing and the check.
        box.pause()
        changes = box.changes()
        listed = [
            {"path": self.templates.scrub(path, True), "kind": kind}
            for path, kind in changes[:_MAX_CHANGES]
        ]
        over = f"it changed over {_MAX_CHANGES:,} files" if len(changes) > _MAX_CHANGES else None
        check = self._check(box, item) if item.check and not attempt.cause else None
        return attempt._replace(changes=listed, incomplete=over, check=check)

    def _run(self, box: Sandbox, item: Item) -> Ending:
        call, data = self._call, self._call.data(item)
        argv, env = call.argv(item), fill(call.env, item)
        try:
            process = box.start(argv, env=env, stdin=data is not None, timeout=call.timeout)
        except InvalidError as error:
            raise TargetError(f"the program could not start: {error}", "not_started") from None
        if data is not None:
            threading.Thread(target=_feed, args=(process, data), daemon=True).start()
        stdout, stderr = bytearray(), bytearray()
        for stream, piece in process:
            if stream == "stderr":
                stderr += piece
                del stderr[:-KEPT_STDERR]
            elif len(stdout) <= call.max_output:
                stdout += piece
                if len(stdout) > call.max_output:
                    process.kill()
        result = process.wait()
        cause = "output_limit" if len(stdout) > call.max_output else result.cause
        return Ending(cause, result.exit_code, bytes(stdout), bytes(stderr))

    def _check(self, agents: Sandbox, item: Item) -> dict[str, Any]:
        """A fork has the agent's files and none of its processes, so none can watch the check."""
        assert self._forks
        with self._forks.using(agents.fork()) as box:
            try:
                _put(box, payload.unpack(item.check_files, item.id))
                result = box.run(item.check, timeout=self._check_timeout)
            except (FileError, StateError) as error:  # The agent's files can cause either.
                return {"passed": False, "cause": error.code, "output": str(error)}
        return {
            "passed": result.ok,
            "cause": result.cause,
            "exit_code": result.exit_code,
            "output": self.excerpt(result.stdout_bytes + result.stderr_bytes, _CHECK_OUTPUT),
        }

    def interrupt(self) -> None:
        if self._forks:
            self._forks.interrupt()

    def close(self) -> None:
        try:
            if self._forks:
                self._forks.close()
        finally:
            if self._snapshot:
                self._snapshot.delete()


def _logged(settings: dict[str, Any]) -> dict[str, Any]:
    """A gateway runs even with nothing allowed, as only it can log what the agent tried."""
    given = {key: value for key, value in settings.items() if value != []}
    if has_allowlist(given):
        return given
    return given | {"network": Policy((), default="deny")}


def _put(box: Sandbox, files: Mapping[str, File]) -> None:
    for path, file in files.items():
        box.files.write(path, file.data, mode=0o755 if file.executable else 0o644)


def _feed(process: Process, data: bytes) -> None:
    with suppress(PinfoldError):  # A program need not read its input.
        process.write(data)
        process.close_stdin()


def _with_network(attempt: Attempt, box: Sandbox) -> Attempt:
    """Each kind of verdict once, with a count. Denials come first, so the limit never hides one."""
    log = box.network_log()
    counts = Counter((e.allowed, e.host, e.port, e.via, e.reason) for e in log)
    names = ("allowed", "host", "port", "via", "reason")
    events = [
        dict(zip(names, kind, strict=True), count=counts[kind])
        for kind in sorted(counts, key=lambda kind: kind[0])[:_MAX_DESTINATIONS]
    ]
    # The gateway drops only repeats, until it has seen more kinds than this.
    if log.dropped and len(counts) > _MAX_DESTINATIONS:
        attempt = attempt._replace(incomplete="its network log overflowed")
    return attempt._replace(network=events)
