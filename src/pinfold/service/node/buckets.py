"""S3-compatible buckets, mounted on the host by rclone. Everything here but `check` blocks.

Each mount is a folder that holds `files`, the cache, the log and rclone's pid. rclone outlives the
server, as the sandbox does. The keys are in its environment and nowhere else.
"""

from __future__ import annotations

import os
import re
import select
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_network
from pathlib import Path
from urllib.parse import urlsplit

from pinfold.kernel.process import pidfd_open, pidfd_send_signal
from pinfold.service.records.model import Bucket
from pinfold.spec.checks import shown
from pinfold.spec.errors import HostError, InvalidError, printable
from pinfold.spec.network import AddressRange

_SECONDS = 30
_ID, _OCTAL = r"[0-9]{1,5}", r"0?[0-7]{3}"
# For each option of ossfs: the form of its value, and what rclone is told.
_OPTIONS: dict[str, tuple[str, str | None]] = {
    "allow_other": ("(true)?", None),  # Always so, where the host lets us.
    "ro": ("", "--read-only"),
    "uid": (_ID, "--uid={}"),
    "gid": (_ID, "--gid={}"),
    "umask": (_OCTAL, "--umask={}"),
    "file_mode": (_OCTAL, "--file-perms={}"),
    "dir_mode": (_OCTAL, "--dir-perms={}"),
    "region": (r"[a-z0-9-]{1,63}", "--s3-region={}"),
    "use_path_request_style": ("", "--s3-force-path-style=true"),
    "stat_cache_expire": (_ID, "--dir-cache-time={}s"),
    "connect_timeout": (r"[1-9][0-9]?", "--contimeout={}s"),
    "readwrite_timeout": (r"[1-9][0-9]{0,2}", "--timeout={}s"),
    "parallel_count": (r"[1-9]|1[0-6]", "--s3-upload-concurrency={}"),
}


def check(bucket: Bucket) -> None:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", bucket.bucket):
        raise InvalidError(f"{shown(bucket.bucket)} is not a bucket's name", "volume_invalid")
    if not all(re.fullmatch(r"[ -~]{1,1024}", key) for key in (bucket.key_id, bucket.secret)):
        raise InvalidError("a bucket's keys are printable ASCII", "volume_invalid")
    _endpoint(bucket)
    _flags(bucket)


def _endpoint(bucket: Bucket) -> str:
    host = r"[A-Za-z0-9_-]{1,63}(?:\.[A-Za-z0-9_-]{1,63}){0,20}|\[[0-9a-fA-F:]{2,39}\]"
    if match := re.fullmatch(rf"(https?://)?((?:{host})(?::[0-9]{{1,5}})?)/?", bucket.endpoint):
        return (match[1] or "https://") + match[2]
    message = "a bucket's endpoint is HOST, HOST:PORT, or one of them after http:// or https://"
    raise InvalidError(message, "volume_invalid")


def _flags(bucket: Bucket) -> list[str]:
    flags = []
    for option in bucket.options:
        name, _, value = option.strip().partition("=")
        if name not in _OPTIONS or not re.fullmatch(_OPTIONS[name][0], value):
            raise InvalidError(
                f"the bucket option {shown(name)} is unknown or has a bad value. The options, "
                f"given without a leading -, are: {', '.join(_OPTIONS)}",
                "volume_invalid",
            )
        if flag := _OPTIONS[name][1]:
            flags.append(flag.format(value))
    return flags


def _require_reachable(endpoint: str, may_reach: Callable[[AddressRange], bool]) -> None:
    try:
        found = socket.getaddrinfo(urlsplit(endpoint).hostname, None)
    except (OSError, ValueError):
        raise InvalidError(f"cannot find the endpoint {endpoint}", "bucket_unreachable") from None
    if not all(may_reach(ip_network(entry[4][0])) for entry in found):
        raise InvalidError(
            f"the endpoint {endpoint} has a private address. The server's operator can allow it "
            "with --allow-network.",
            "network_target_forbidden",
        )


def _environment(bucket: Bucket, folder: str) -> dict[str, str]:
    passed = ("PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY")
    endpoint = _endpoint(bucket)
    return {name: value for name, value in os.environ.items() if name.upper() in passed} | {
        "HOME": folder,
        "RCLONE_CONFIG": "/dev/null",
        "RCLONE_S3_PROVIDER": "Alibaba" if endpoint.endswith(".aliyuncs.com") else "Other",
        "RCLONE_S3_ENDPOINT": endpoint,
        "RCLONE_S3_ACCESS_KEY_ID": bucket.key_id,
        "RCLONE_S3_SECRET_ACCESS_KEY": bucket.secret,
        "RCLONE_S3_NO_CHECK_BUCKET": "true",
    }


def _program(name: str, install: str) -> str:
    if path := shutil.which(name):
        return path
    raise HostError(f"a bucket needs {name} on the server's PATH; {install}", "no_fuse")


def _others_allowed() -> bool:
    with suppress(OSError), open("/etc/fuse.conf") as file:
        if "user_allow_other" in map(str.strip, file):
            return True
    return os.geteuid() == 0


def mount(
    bucket: Bucket,
    prefix: str,
    read_only: bool,
    folder: str,
    may_reach: Callable[[AddressRange], bool],
) -> str:
    """Give the path of the bucket's files. After a failure, `unmount` clears up."""
    rclone = _program(
        "rclone", "get it from rclone.org, or run: conda install -c conda-forge rclone"
    )
    _program("fusermount3", "run: sudo apt install fuse3")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise HostError("a bucket needs /dev/fuse, which the server cannot open", "no_fuse")
    _require_reachable(_endpoint(bucket), may_reach)
    files, remote = f"{folder}/files", os.path.normpath(f":s3:{bucket.bucket}/{prefix}")
    os.makedirs(files, 0o700)
    env, flags = _environment(bucket, folder), _flags(bucket)
    _try_keys(rclone, remote, flags, env)
    command = [rclone, "mount", remote, files, f"--cache-dir={folder}/cache", "--umask=0"]
    # With no delay, closing a file uploads it, so ending the sandbox loses nothing.
    command += ["--vfs-cache-mode=writes", "--vfs-write-back=0s", "--vfs-cache-max-size=1G"]
    command += ["--dir-cache-time=5s", "--file-perms=0777", *flags]
    command += ["--read-only"] * read_only + ["--allow-other"] * _others_allowed()
    with open(f"{folder}/log", "wb") as log:
        null = subprocess.DEVNULL
        process = subprocess.Popen(
            command, env=env, cwd="/", stdin=null, stdout=log, stderr=log, start_new_session=True
        )
    threading.Thread(target=process.wait, name="pinfold-bucket", daemon=True).start()
    Path(folder, "pid").write_text(str(process.pid))
    deadline = time.monotonic() + _SECONDS
    while not os.path.ismount(files):
        if process.returncode is not None or time.monotonic() > deadline:
            with open(f"{folder}/log", errors="replace") as said:
                raise HostError(f"rclone did not mount: {printable(said.read(600))}", "no_fuse")
        time.sleep(0.02)
    return files


def _try_keys(rclone: str, remote: str, flags: list[str], env: dict[str, str]) -> None:
    """A mount succeeds whatever the keys are, and fails only when it is used."""
    region = [flag for flag in flags if flag.startswith("--s3-")]
    once = ["--retries=1", "--low-level-retries=1", "--contimeout=10s", "--max-depth=1"]
    try:
        done = subprocess.run(
            [rclone, "lsd", remote, *once, *region],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return  # A very long listing, which has therefore begun.
    if done.returncode:
        # Only the code: the endpoint's words may repeat a key.
        code = re.search(rb"api error (\w{1,64})|(directory not found)", done.stderr)
        why = code[code.lastindex or 0].decode() if code else "the endpoint did not answer as S3"
        raise InvalidError(f"cannot list the bucket: {why}", "bucket_unreachable")


def unmount(folder: str) -> None:
    files = f"{folder}/files"
    _end_rclone(folder)
    if program := shutil.which("fusermount3"):  # In case rclone could not do so itself.
        subprocess.run([program, "-uzq", files], capture_output=True)
    with suppress(FileNotFoundError):
        os.rmdir(files)  # Fails while it is mounted, so the next line never empties a bucket.
    shutil.rmtree(folder, ignore_errors=True)


def _end_rclone(folder: str) -> None:
    with suppress(OSError, ValueError):
        pid = int(Path(folder, "pid").read_text())
        with open(pidfd_open(pid), "rb") as process:
            words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
            # After a reboot, the pid is somebody else's.
            if os.fsencode(f"--cache-dir={folder}/cache") in words:
                ended = select.poll()
                ended.register(process, select.POLLIN)
                for number in (signal.SIGTERM, signal.SIGKILL):
                    pidfd_send_signal(process.fileno(), number)
                    if ended.poll(10_000):
                        break
