"""The real command, in a process of its own, and a real shell on a real terminal."""

import contextlib
import fcntl
import os
import re
import select
import signal
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

from tests.support import need_program

PINFOLD = [sys.executable, "-m", "pinfold"]
PATH = "/usr/local/bin:/usr/bin:/bin"

FORBIDDEN = "read-only file|resource busy|permission denied|not permitted|must be superuser"
ABSENT = "no such file|not a git repository|connection refused"


class User:
    """Someone with a home, a project in it, and little in their environment."""

    def __init__(self, folder):
        self.home = folder / "home"
        self.project = self.home / "project"
        self.project.mkdir(parents=True)
        self.tmp = folder / "tmp"
        self.tmp.mkdir()
        (self.home / ".gitconfig").write_text(
            "[user]\nname = Tester\nemail = tester@example.com\n[init]\ndefaultBranch = main\n"
            '[protocol "file"]\nallow = always\n'
        )
        launcher = folder / "launch/pinfold"
        write(launcher, f'#!/bin/sh\nexec {sys.executable} -m pinfold "$@"\n', 0o755)
        self.env = {
            "HOME": str(self.home),
            "PATH": f"{PATH}:{launcher.parent}",
            "TMPDIR": str(self.tmp),
            "LANG": "C.UTF-8",
            "PINFOLD_HOME": os.environ["PINFOLD_HOME"],
            "PINFOLD_RUNTIME": os.environ["PINFOLD_RUNTIME"],
        }

    def _options(self, options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        if "input" not in options:
            streams["stdin"] = subprocess.DEVNULL
        env = self.env | {k: str(v) for k, v in options.pop("env", {}).items()}
        return {"cwd": self.project, "env": env, **streams, **options}

    def call(self, *argv, status=0, **options):
        done = subprocess.run([*map(str, argv)], timeout=120, **self._options(options))
        assert status is None or done.returncode == status, (done.stdout, done.stderr)
        return done

    def pinfold(self, *arguments, **options):
        return self.call(*PINFOLD, *arguments, **options)

    def run(self, script, *flags, **options):
        """A shell script, in a sandbox."""
        return self.pinfold("run", *flags, "--", "sh", "-ec", script, **options)

    def hidden(self, *commands, **options):
        """As `fails`, for commands that find nothing inside. Each must first work on the host."""
        self.host("\n".join(commands), **options)
        return fails(*commands, saying=ABSENT)

    def refused(self, *flags, **options):
        """What Pinfold says when it will not run a command, though it knows the flags."""
        done = self.run("echo started", *flags, status=125, **options)
        assert done.stdout == ""
        assert "Traceback" not in done.stderr and "No such option" not in done.stderr
        return done.stderr

    @contextlib.contextmanager
    def start(self, script, *flags, **options):
        argv = [*PINFOLD, "run", *map(str, flags), "--", "sh", "-c", script]
        with subprocess.Popen(argv, **self._options(options)) as process:
            try:
                yield process
            except BaseException:
                process.kill()  # Or a failing test would wait for it for ever.
                raise

    def host(self, script, **options):
        """A shell script, outside. `pinfold` is on its PATH."""
        return self.call("bash", "-ec", script, **options).stdout


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def tree(folder):
    """Every path below a folder, with a file's content."""
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def fails(*commands, saying=FORBIDDEN):
    """A script in which each of these must fail, with a message that matches `saying`.

    A slip in a command or a path gives another message. For what is absent, use `User.hidden`.
    """
    return "".join(
        f'if said=$( ({command}) 2>&1 >/dev/null); then echo "it worked: {number}"; exit 1; fi\n'
        f'echo "$said" | grep -qiE \'{saying}\' || {{ echo "{number} said: $said"; exit 1; }}\n'
        for number, command in enumerate(commands)
    )


def processes():
    """The parent, state and session of each process, by id."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            state, parent, _, session = (entry / "stat").read_text().rpartition(")")[2].split()[:4]
        except (OSError, ValueError):
            continue
        found[int(entry.name)] = int(parent), state, int(session)
    return found


def descendants(pid):
    table, found = processes(), [pid]
    for parent in found:
        found += [child for child, row in table.items() if row[0] == parent]
    return {child: table[child][1] for child in found[1:]}


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Shell:
    """An interactive bash. It does no line editing, so its terminal keeps a command's settings."""

    PROMPT = "host> "

    def __init__(self, user):
        self.master, self.slave = os.openpty()
        self.resize(24, 80)
        self._unread = ""
        self.process = subprocess.Popen(
            [need_program("setsid"), "--ctty", "bash", "--norc", "--noediting", "-i"],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
            cwd=user.project,
            env=user.env | {"PS1": self.PROMPT, "TERM": "vt100", "HISTFILE": "/dev/null"},
        )
        self.prompt()

    def resize(self, rows, cols):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, cols, 0, 0))

    def settings(self):
        return termios.tcgetattr(self.slave)

    def is_raw(self):
        return not self.settings()[3] & termios.ICANON

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, pattern):
        """All that is shown, up to and with the first match."""
        deadline = time.monotonic() + 30
        while not (match := re.search(pattern, self._unread)):
            left = max(0, deadline - time.monotonic())
            assert select.select([self.master], [], [], left)[0], (pattern, self._unread)
            self._unread += os.read(self.master, 65536).decode(errors="replace")
        shown, self._unread = self._unread[: match.end()], self._unread[match.end() :]
        return shown

    def prompt(self):
        return self.expect(self.PROMPT)

    def enter(self, line):
        """Type a line, and pass over its echo."""
        self.type(line + "\n")
        self.expect(re.escape(line) + r"\r*\n")

    def status(self):
        self.enter("echo $?")
        return int(self.prompt().split()[0])

    def close(self):
        for pid, (_, _, session) in processes().items():
            if session == self.process.pid:
                try:
                    os.kill(pid, signal.SIGKILL)
                except ProcessLookupError:
                    pass
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)
