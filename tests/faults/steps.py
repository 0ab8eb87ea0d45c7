"""An exception, or a fork, at every step of every call of the library.

A step of the caller's thread is a place where Python runs signal handlers: the start of a function,
and the return from a built-in one. A step of Pinfold's other threads is an audited system call.
"""

import contextlib
import gc
import itertools
import os
import queue
import signal
import sys
import threading
import time
import warnings

from pinfold import PinfoldError, Pool, Sandbox, Snapshot, StateError
from tests.faults.census import PATIENCE, until
from tests.faults.fuse import STEPS

FILES = {f"dir{n}/file": f"content {n}".encode() for n in range(3)}
_ERRORS = (TimeoutError, KeyboardInterrupt, RuntimeError)
_OUTPUT = "".join(f"{n}\n" for n in range(1, 60001))


def _paused(box):
    try:
        return not box.run("true").ok
    except StateError as error:
        assert error.code == "sandbox_paused", error
        return True


def _content(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


class Calls:
    """Each call is a generator: it prepares, yields the call, and checks what that has left."""

    NAMES = """create close fork snapshot changes pause resume rollback apply run wait write read
        run_code acquire connect""".split()  # noqa: SIM905

    def __init__(self, work, **settings):
        self.work, self.settings = work, settings
        self._restore()
        self.box = Sandbox(work, **settings)
        self.taken = self.box.snapshot()
        self._pool = self._server = None

    def _restore(self):
        for name, content in FILES.items():
            (self.work / name).parent.mkdir(parents=True, exist_ok=True)
            (self.work / name).write_bytes(content)

    def end(self):
        self.box.close()
        if self._pool:
            self._pool.close()
        for snapshot in Snapshot.all():
            if snapshot == self.taken or snapshot.name == "stepped":
                snapshot.delete()

    def create(self):
        yield lambda: Sandbox(self.work, **self.settings).close()

    def close(self):
        box = Sandbox(**self.settings)
        yield box.close
        box.close()

    def fork(self):
        yield lambda: self.box.fork().close()

    def snapshot(self):
        yield lambda: self.box.snapshot("stepped")

    def changes(self):
        yield lambda: self.box.changes(self.taken)

    def pause(self):
        yield self.box.pause
        if _paused(self.box):
            self.box.resume()

    def resume(self):
        self.box.pause()
        yield self.box.resume
        if _paused(self.box):
            self.box.resume()

    def rollback(self):
        self.box.run("for d in dir*; do echo later >$d/file; echo new >$d/new; done")
        later = _content(self.work)
        yield lambda: self.box.rollback(self.taken)
        assert _content(self.work) in (later, FILES), "the workspace is half restored"
        if _content(self.work) == later:
            self.box.rollback(self.taken)

    def apply(self):
        with Sandbox(self.work, review=True, **self.settings) as box:
            box.run("for d in dir*; do echo later >$d/file; done")
            yield box.review().apply
            found = _content(self.work)
        assert found in (FILES, dict.fromkeys(FILES, b"later\n")), "it is half applied"
        self._restore()

    def run(self):
        yield lambda: self.box.run("cat >/dev/null", stdin=bytes(300_000))
        deadline = time.monotonic() + PATIENCE
        while any(each.command.startswith("cat") for each in self.box.processes()):
            assert time.monotonic() < deadline, "the command runs on"

    def wait(self):
        process = self.box.start("seq 60000")
        yield process.wait
        result = process.wait(PATIENCE)
        assert result.stdout == _OUTPUT and not result.truncated, "output is lost or repeated"

    def write(self):
        self.box.rootfs.write("/tmp/whole", b"old")
        yield lambda: self.box.rootfs.write("/tmp/whole", [bytes(200_000)] * 2)
        assert self.box.rootfs.read("/tmp/whole") in (b"old", bytes(400_000))

    def read(self):
        yield lambda: self.box.files.read("dir0/file")

    def run_code(self):
        self.box.run_code("kept = 7")
        yield lambda: self.box.run_code("print(1)")
        assert self.box.run_code("kept", timeout=PATIENCE).text == "7"

    def acquire(self):
        self._pool = self._pool or Pool(1, **self.settings)
        yield lambda: self._pool.acquire().close()
        with self._pool.acquire() as box:
            assert box.run("true").ok
        until(lambda: self._pool.ready, "the pool does not refill")

    def connect(self):
        def refused():
            with contextlib.suppress(StateError):
                self.box.connect(9).close()

        yield refused

    def around(self, name, inject):
        """Make the call within `inject`, which gives whether its fault landed."""
        steps = getattr(self, name)()
        landed = inject(next(steps))
        next(steps, None)
        assert self.box.run("echo alive", timeout=PATIENCE).stdout == "alive\n"
        return landed


_listeners = []


def _audit(event, _):
    for listener in _listeners:
        if event.startswith(STEPS):
            listener()


sys.addaudithook(_audit)


@contextlib.contextmanager
def _at_each_system_call(listener):
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def _expecting(error, raised, call):
    try:
        call()
    except BaseException as caught:
        if caught is not error:
            raise
    else:
        assert not raised, f"{error!r} was swallowed"
    finally:
        error.__traceback__ = None
    return bool(raised)


def _in_finalizer(frame):
    """Python itself drops an exception there."""
    while frame and frame.f_code.co_name not in ("__del__", "_remove", "remove"):
        frame = frame.f_back
    return frame is not None


def raise_here(error, step):
    """At that step of the caller's own thread."""

    def inject(call):
        left, raised = [step], []

        def profile(frame, event, _):
            generator = frame.f_code.co_flags & 0x20  # It may be being closed by its finalizer.
            if event in ("call", "c_return") and not generator and not _in_finalizer(frame):
                left[0] -= 1
                if left[0] == 0 and frame.f_code is not profiled.__code__:
                    raised.append(error)
                    raise error

        def profiled():
            sys.setprofile(profile)
            try:
                call()
            finally:
                sys.setprofile(None)

        return _expecting(error, raised, profiled)

    return inject


def signal_meanwhile(error, step):
    """From a real signal's handler, while another thread is held at that step of its own."""

    def inject(call):
        main, left, raised, armed = threading.get_ident(), [step], [], [True]
        handled = threading.Event()

        def handler(_, frame):
            handled.set()
            if armed and not _in_finalizer(frame):
                raised.append(error)
                raise error

        def listener():
            if threading.get_ident() != main:
                left[0] -= 1
                while left[0] == 0 and armed and not handled.is_set():
                    signal.pthread_kill(main, signal.SIGUSR1)
                    handled.wait(1)

        def armed_call():
            try:
                call()
            finally:
                del armed[:]

        signal.signal(signal.SIGUSR1, handler)
        with _at_each_system_call(listener):
            return _expecting(error, raised, armed_call) or left[0] <= 0

    return inject


class Workers:
    """Forks, from a thread of their own, that keep whatever they inherit until the block ends."""

    def __init__(self):
        self.pids, self._orders = [], queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        while forked := self._orders.get():
            if (pid := os.fork()) == 0:
                _listeners.clear()
                time.sleep(3 * PATIENCE)
                os._exit(0)
            self.pids.append(pid)
            forked.set()

    def fork_at(self, steps):
        """At each step whose number is in `steps`. Fails if the call then waits for a worker."""

        def inject(call):
            count, before = [0], len(self.pids)

            def listener():
                if threading.current_thread() is not self._thread:
                    count[0] += 1
                    if count[0] in steps and self._orders.empty():
                        self._orders.put(forked := threading.Event())
                        forked.wait(0.05)  # Pinfold may be keeping forks back at this step.

            failures = []

            def work():
                try:
                    call()
                except PinfoldError as error:
                    failures.append(error)

            with _at_each_system_call(listener):
                (caller := threading.Thread(target=work, daemon=True)).start()
                caller.join(PATIENCE)
            assert not caller.is_alive(), "it waits for a worker"
            assert not failures, failures
            return len(self.pids) - before

        return inject

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._orders.put(None)
        self._thread.join()
        for pid in self.pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def sweep(calls, name, fault, steps):
    """Inject at each of `steps`, until one lies past the call's end. Gives how many landed."""
    landed = 0
    for step, error in zip(steps, itertools.cycle(_ERRORS), strict=False):
        if not calls.around(name, fault(error(), step)):
            break
        landed += 1
    return landed


class Stepped:
    """The lane's part. With `--quick`, each kind of fault lands at a seeded few of the steps."""

    def __init__(self, ground, quick):
        self._ground, self._quick = ground, quick

    def _steps(self, stride):
        stride = stride if self._quick else 1
        return itertools.count(self._ground.rng.randint(1, stride), stride)

    def run(self, only, landed):
        warnings.filterwarnings("ignore", "coroutine .* was never awaited")
        warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
        Sandbox().close()
        before = self._ground.census.take()
        calls = Calls(self._ground.disk / "work")
        for name in Calls.NAMES:
            calls.around(name, lambda call: call())  # It imports, and starts what stays.
            if only in f"exception/{name}":
                stride = 41 if name == "run_code" else 11
                landed["exception"] += sweep(calls, name, raise_here, self._steps(stride))
                landed["exception"] += sweep(calls, name, signal_meanwhile, self._steps(23))
            if only in f"fork/{name}":
                with Workers() as workers:
                    every = range(self._ground.rng.randint(1, 3), 10**6, 3) if self._quick else None
                    landed["fork"] += calls.around(name, workers.fork_at(every or range(10**6)))
        calls.end()
        gc.collect()
        self._ground.gc()
        self._ground.census.returns_to(before)
