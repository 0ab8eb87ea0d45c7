"""Runs one Jupyter kernel, and speaks for it in lines on standard input and output.

A request is a line of JSON. An answer is `TAG KIND JSON`, with the tag of its request. A kernel's
content passes through undecoded, since the host must check it anyway. When the kernel ends, so does
this, with the same status, and execd names the cause.

jupyter_client would cost each context a third of a second and 20 MB, for the few lines here that
sign a message.
"""

from __future__ import annotations

import hmac
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from string import Template
from typing import Any, NoReturn

import kernelspecs
import zmq
from pinfold_profile import private_folder

_DISPLAYS = ("display_data", "update_display_data", "execute_result", "clear_output")
_OUTPUTS = ("stream", "error", *_DISPLAYS)
_CHANNELS = ("shell", "iopub", "stdin", "control", "hb")
_ASK = "kernel_info_request"
_DELIMITER = b"<IDS|MSG>"
_WAKE = 0.5  # Between wake-ups of an interrupted cell.
_GRACE = 3.0  # For a cell to obey an interrupt, before its kernel is killed.
_CLOCK = os.environ.pop("EXECD_CLOCK_FD", None)


def _now() -> float:
    """By execd's clock, which stands still while the sandbox is frozen for a fork or a snapshot."""
    while _CLOCK:
        state, moment = os.pread(int(_CLOCK), 48, 0), time.monotonic()
        if state == os.pread(int(_CLOCK), 48, 0):
            lost, stopped = map(float, state.split())
            return min(moment, stopped) - lost
    return time.monotonic()


class Kernel:
    def __init__(self, spec: dict[str, Any]) -> None:
        self._spec = spec
        self._key = os.urandom(16).hex()
        self._session = os.urandom(16).hex()
        self._context = zmq.Context()
        argv, folder = kernelspecs.command(spec), _new_folder()
        # Anyone who can reach a kernel's TCP port can read its output, but not every kernel has
        # Unix sockets. Those that are written in Python do.
        local = self.in_python = os.path.basename(argv[0]).startswith("python")
        ports = dict(zip(_CHANNELS, range(1, 6) if local else _free_ports()))  # noqa: B905
        address = f"{folder}/socket" if local else "127.0.0.1"
        connection = {
            "transport": "ipc" if local else "tcp",
            "ip": address,
            "key": self._key,
            "signature_scheme": "hmac-sha256",
            "kernel_name": "",
            **{f"{name}_port": port for name, port in ports.items()},
        }
        with open(f"{folder}/kernel.json", "w") as file:
            json.dump(connection, file)
        env = {k: Template(v).safe_substitute(os.environ) for k, v in spec.get("env", {}).items()}
        self.process = subprocess.Popen(
            [word.replace("{connection_file}", f"{folder}/kernel.json") for word in argv],
            env={**os.environ, **env, "JPY_PARENT_PID": str(os.getpid())},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        prefix = f"ipc://{address}-" if local else f"tcp://{address}:"
        self.shell = self._connect(zmq.DEALER, f"{prefix}{ports['shell']}")
        self.control = self._connect(zmq.DEALER, f"{prefix}{ports['control']}")
        self.iopub = self._connect(zmq.SUB, f"{prefix}{ports['iopub']}")
        self.iopub.subscribe(b"")

    def _connect(self, kind: int, address: str) -> Any:
        channel = self._context.socket(kind)
        channel.reconnect_ivl = 10
        channel.rcvhwm = 0  # A kernel drops what cannot be queued, and it could be the last word.
        channel.connect(address)
        return channel

    def send(self, channel: Any, kind: str, content: dict[str, Any]) -> str:
        id = os.urandom(16).hex()
        header = {
            "msg_id": id,
            "msg_type": kind,
            "session": self._session,
            "username": "pinfold",
            "date": time.strftime("%Y-%m-%dT%H:%M:%S.000000Z", time.gmtime()),
            "version": "5.3",
        }
        parts = [json.dumps(header).encode(), b"{}", b"{}", json.dumps(content).encode()]
        signature = hmac.new(self._key.encode(), b"".join(parts), "sha256").hexdigest()
        channel.send_multipart([_DELIMITER, signature.encode(), *parts])
        return id

    def interrupt(self) -> None:
        # SIGINT ends Deno, though its kernelspec does not ask for a message.
        deno = os.path.basename(self._spec["argv"][0]) == "deno"
        if self._spec.get("interrupt_mode", "message" if deno else "signal") == "message":
            self.send(self.control, "interrupt_request", {})
        else:
            self.signal(signal.SIGINT)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


def _new_folder() -> str:
    """In /dev/shm, so that no snapshot holds a key or a socket."""
    parent = private_folder("pinfold-kernels", ("/dev/shm", "/tmp"))
    for name in os.listdir(parent):
        if name == str(os.getpid()) or not os.path.exists(f"/proc/{name}"):
            shutil.rmtree(f"{parent}/{name}", ignore_errors=True)
    os.mkdir(f"{parent}/{os.getpid()}")
    return f"{parent}/{os.getpid()}"


def _free_ports() -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.socket()) for _ in _CHANNELS]
        for sock in held:
            sock.bind(("127.0.0.1", 0))
        return [sock.getsockname()[1] for sock in held]


def _decode(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data.decode("utf-8", "replace"))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


class Cell:
    def __init__(self, request: dict[str, Any], id: str) -> None:
        self.tag: str = request["tag"]
        self.id = id
        self.room: int = request["max_output"]
        self.deadline = _now() + (request["timeout"] or float("inf"))
        self.started = False
        self.wants_interrupt = False
        self.stopped: str | None = None  # Why it was interrupted.
        self.kill_at = self.interrupt_at = self.wake_at = self.give_up_at = float("inf")
        self.idle = False
        self.barrier: str | None = None  # A request that is answered after its output, as a rule.
        self.has_value = False
        self.reply: dict[str, Any] | None = None
        self.count: object = None

    @property
    def is_complete(self) -> bool:
        return self.reply is not None and (self.barrier is None or self.has_value)

    def stop(self, why: str) -> None:
        """Interrupt it until it ends, and kill the kernel if it will not."""
        if self.kill_at == float("inf"):
            self.stopped, self.deadline = why, float("inf")
            self.interrupt_at = _now()
            self.kill_at = self.interrupt_at + _GRACE


class Bridge:
    def __init__(self, kernel: Kernel, about: dict[str, Any]) -> None:
        self._kernel = kernel
        self._about = about
        self._cell: Cell | None = None
        self._asked: set[str] = set()
        self._ask_at = 0.0
        self._heard = False
        self._queue: list[dict[str, Any]] = []  # A server and its remote clients may all send.
        self._curious: list[str] = []
        self._incoming, self._outgoing, self._log = bytearray(), bytearray(), b""

    def run(self) -> NoReturn:
        kernel, poller = self._kernel, zmq.Poller()
        assert kernel.process.stderr
        log, (woken, waker) = kernel.process.stderr.fileno(), os.pipe()
        for fd in (1, log, waker):
            os.set_blocking(fd, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(waker)
        for source in (0, log, woken, kernel.shell, kernel.iopub, kernel.control):
            poller.register(source, zmq.POLLIN)
        while kernel.process.poll() is None:
            wait = self._tend()
            self._flush()
            poller.register(1, zmq.POLLOUT if self._outgoing else 0)
            for source, _ in poller.poll(int(min(max(wait, 0), 3600) * 1000) + 1):
                if source == 0:
                    self._read_requests()
                elif source == log:
                    if not self._read_log(log):
                        poller.unregister(log)
                elif source == woken:
                    os.read(woken, 512)
                elif source != 1:
                    self._receive(source)
        self._leave(log)

    def _leave(self, log: int) -> NoReturn:
        while self._kernel.iopub.poll(20):
            self._receive(self._kernel.iopub)
        self._read_log(log)
        stopped = self._cell and self._cell.stopped
        self._say("*", "died", {"log": self._log.decode("utf-8", "replace"), "stopped": stopped})
        os.set_blocking(1, True)
        while self._outgoing:
            self._flush()
        status = self._kernel.process.returncode
        os._exit(128 - status if status < 0 else status)

    def _read_log(self, fd: int) -> bool:
        try:
            data = os.read(fd, 1 << 20)
        except BlockingIOError:
            return True
        self._log = (self._log + data)[-4000:]
        return bool(data)

    def _say(self, tag: str, kind: str, content: Any) -> None:
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self._outgoing += f"{tag} {kind} ".encode() + data.replace(b"\n", b" ") + b"\n"

    def _flush(self) -> None:
        try:
            while self._outgoing:
                del self._outgoing[: os.write(1, self._outgoing[: 1 << 16])]
        except BlockingIOError:
            pass

    def _read_requests(self) -> None:
        data = os.read(0, 1 << 16)
        if not data:
            self._kernel.signal(signal.SIGKILL)
        self._incoming += data
        if b"\n" in data:
            *lines, self._incoming = self._incoming.split(b"\n")
            for line in lines:
                self._obey(_decode(bytes(line)))

    def _obey(self, request: dict[str, Any]) -> None:
        op, tag, cell = request.get("op"), request.get("tag"), self._cell
        if op == "execute":
            self._queue.append(request)
            self._say(request["tag"], "queued", {})
        elif op == "interrupt" and cell:
            cell.wants_interrupt, cell.stopped = True, cell.stopped or "interrupted"
        elif op == "cancel":
            self._queue = [waiting for waiting in self._queue if waiting["tag"] != tag]
            if cell and cell.tag == tag:
                cell.stop("interrupted")
        elif op == "describe":
            self._about.setdefault("settings", request["settings"])
            self._curious.append(request["tag"])

    def _begin(self, request: dict[str, Any]) -> Cell:
        content = {
            "code": request["code"],
            "silent": request["silent"],
            "store_history": not request["silent"],
            "user_expressions": {},
            "allow_stdin": False,
            "stop_on_error": False,
        }
        self._log = b""
        self._say(request["tag"], "begun", {})
        self._flush()  # A host that has not heard this may run the cell again elsewhere.
        return Cell(request, self._kernel.send(self._kernel.shell, "execute_request", content))

    def _tend(self) -> float:
        """Do what is due, and give the seconds until more will be."""
        now, kernel, cell = _now(), self._kernel, self._cell
        if not (self._heard and "info" in self._about):
            # What a kernel publishes before the subscription reaches it is lost, so ask until an
            # answer has come on both channels.
            if now >= self._ask_at:
                self._asked.add(kernel.send(kernel.shell, _ASK, {}))
                self._ask_at = now + (0.05 if "info" in self._about else 2)
            return self._ask_at - now
        while self._curious:
            self._say(self._curious.pop(), "ready", self._about)
        if cell and cell.idle and (cell.is_complete or now >= cell.give_up_at):
            self._finish(cell)
            cell = None
        if cell is None:
            if kernel.process.poll() is not None:
                return 0
            if not self._queue:
                return 3600
            cell = self._cell = self._begin(self._queue.pop(0))
        if now >= cell.deadline:
            cell.stop("timeout")
        if now >= cell.kill_at:
            kernel.signal(signal.SIGKILL)
            return 1
        # Until a kernel has begun on a cell, it ignores interrupts.
        if cell.started and not cell.idle and (cell.wants_interrupt or now >= cell.interrupt_at):
            kernel.interrupt()
            cell.wants_interrupt = False
            cell.wake_at = now + _WAKE if kernel.in_python else float("inf")
        if now >= cell.wake_at:
            # Python misses a signal that comes just before it blocks, until another one wakes it.
            # A second SIGINT would break into the cell's own handler. SIGURG does nothing else.
            kernel.process.send_signal(signal.SIGURG)
            cell.wake_at = now + _WAKE
        if now >= cell.interrupt_at:
            cell.interrupt_at = now + (1 if cell.started else 0.02)
        due = (cell.deadline, cell.kill_at, cell.interrupt_at, cell.wake_at, cell.give_up_at)
        return min(due) - now

    def _finish(self, cell: Cell) -> None:
        reply = cell.reply or {}
        payload = [item for item in reply.get("payload") or () if isinstance(item, dict)]
        for item in payload:
            if item.get("source") == "page":  # What `print?` shows.
                self._pass_on(cell, "display_data", json.dumps({"data": item.get("data")}).encode())
        if any(i.get("source") == "ask_exit" and not i.get("keepkernel") for i in payload):
            with suppress(subprocess.TimeoutExpired):
                self._kernel.process.wait(_GRACE)  # Or the next cell would be the one to find out.
                return
        done = {"status": reply.get("status"), "stopped": cell.stopped}
        done["count"] = reply.get("execution_count", cell.count)
        for name in ("ename", "evalue"):
            done[name] = str(reply.get(name, ""))[:2000]
        self._say(cell.tag, "done", done)
        self._cell = None

    def _receive(self, channel: Any) -> None:
        parts = channel.recv_multipart()
        start = parts.index(_DELIMITER) + 2 if _DELIMITER in parts else len(parts)
        if len(parts) < start + 4:
            return
        header, parent, _, content = parts[start : start + 4]
        kind, cause = _decode(header).get("msg_type"), _decode(parent).get("msg_id")
        cell = self._cell
        if cell and cause == cell.id:
            if kind in _OUTPUTS:
                cell.has_value |= kind == "execute_result"
                self._pass_on(cell, str(kind), content)
            elif kind == "execute_reply":
                cell.reply = _decode(content)
            elif kind == "execute_input":
                cell.count = _decode(content).get("execution_count")
            elif kind == "status":
                cell.started = True
                if _decode(content).get("execution_state") == "idle":
                    # An interrupt at the wrong moment keeps ipykernel from ever replying.
                    cell.idle, cell.give_up_at = True, _now() + 1
                    if not self._kernel.in_python:  # Deno may publish a value after going idle.
                        cell.barrier = self._kernel.send(self._kernel.shell, _ASK, {})
        elif cell and cell.barrier and cause == cell.barrier:
            if kind == "status" and _decode(content).get("execution_state") == "idle":
                cell.give_up_at = _now() + (0.03 if cell.reply else 1)
        elif isinstance(cause, str) and cause in self._asked:
            self._heard |= channel is self._kernel.iopub
            if kind == "kernel_info_reply":
                self._about["info"] = _decode(content).get("language_info")
                self._ask_at = min(self._ask_at, _now() + 0.05)

    def _pass_on(self, cell: Cell, kind: str, content: bytes) -> None:
        if cell.room < 0:
            return
        room = cell.room - len(cell.tag) - len(kind) - 3
        cell.room = room - len(content)
        if cell.room >= 0:
            self._say(cell.tag, kind, content)
            return
        cell.stop("output_limit")
        if kind == "stream":
            head = _decode(content)
            text = str(head.get("text"))[: max(0, room)]
            while text and len(content := json.dumps({**head, "text": text}).encode()) > room:
                text = text[: len(text) * room // len(content)]
            if text:
                self._say(cell.tag, kind, content)
