"""ADD of a URL or a git repository. A sandbox with the build's own network does the fetching."""

from __future__ import annotations

import os
import posixpath
import re
import sys
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from pinfold.backends.local import origin
from pinfold.build import running
from pinfold.build.dockerfile import Step, invalid, unsupported
from pinfold.build.scope import BuildScope
from pinfold.host.state import state_dir
from pinfold.images import limits
from pinfold.spec.errors import printable
from pinfold.spec.sandbox import make_spec

_REMOTE = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://|git@")
_DOWNLOAD = """
import email.utils, hashlib, os, resource, sys, urllib.request
url, name, checksum, limit = (os.environ[key] for key in ("URL", "NAME", "CHECKSUM", "LIMIT"))
resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit),) * 2)
kind = checksum.partition(":")[0] or "sha256"
digest = hashlib.new(kind)
try:
    with urllib.request.urlopen(url, timeout=120) as answer, open(name, "xb") as file:
        while data := answer.read(1 << 20):
            digest.update(data)
            file.write(data)
        if answer.length:
            sys.exit("the download was cut short")
except OSError as error:
    sys.exit(str(error))
if checksum and checksum != f"{kind}:{digest.hexdigest()}":
    sys.exit(f"its checksum is {kind}:{digest.hexdigest()}")
changed = email.utils.parsedate_tz(answer.headers.get("Last-Modified", ""))
os.utime(name, (email.utils.mktime_tz(changed) if changed else 0,) * 2)
os.chmod(name, 0o600)
"""
_CLONE = """
command -v git >/dev/null || { echo "this machine has no git"; exit 1; }
git init -q "$NAME"; cd "$NAME"; git remote add origin -- "$URL"
fetch() { git fetch -q "$@" origin -- "$REF" 2>/dev/null; }
if fetch --depth 1 || fetch; then REF=FETCH_HEAD; else git fetch -q --tags origin; fi
git checkout -q --detach "$REF"; commit=$(git rev-parse HEAD)
case $commit in "$CHECKSUM"*) ;; *) echo "its commit is $commit"; exit 1 ;; esac
git submodule -q update --init --recursive --depth 1
git remote set-url origin -- "$SHOWN"; rm -f .git/FETCH_HEAD
[ "$KEEP" ] || find . -name .git -prune -exec rm -rf {} +
"""


def is_remote(source: str) -> bool:
    return bool(_REMOTE.match(source))


def _job(step: Step, url: str, checksum: str) -> tuple[list[str], dict[str, str], str]:
    """The command, its environment, and where in its workspace the result will be."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise invalid("ADD has a malformed URL") from None
    if parts.scheme not in ("http", "https", "git"):
        hint = "clone it in a RUN with --mount=type=ssh"
        raise unsupported("ADD by any protocol but http, https and git", hint)
    if parts.scheme != "git" and not parts.path.endswith(".git"):
        if checksum and not re.fullmatch(r"sha(256|384|512):[0-9a-f]{64,128}", checksum):
            raise invalid("--checksum of a URL is sha256: and its digest")
        name = posixpath.basename(unquote(parts.path)).lstrip("\0")
        name = name if name.strip(".") else "__unnamed__"
        env = {"URL": url, "NAME": name, "LIMIT": str(limits.layer_bytes())}
        return [os.path.realpath(sys.executable), "-ISc", _DOWNLOAD], env, name
    if checksum and not re.fullmatch("[0-9a-f]{7,64}", checksum):
        raise invalid("--checksum of a git repository is its commit")
    ref, _, folder = parts.fragment.partition(":")
    if ref.startswith("-"):
        raise invalid(f"{printable(ref, 80)} is no git reference")
    bare = parts._replace(fragment="")
    env = {"URL": bare.geturl(), "NAME": "clone", "REF": ref or "HEAD"}
    env["SHOWN"] = bare._replace(netloc=bare.netloc.rpartition("@")[2]).geturl()
    env["KEEP"] = "1" * (step.flags.get("keep-git-dir", "false") != "false")
    return (
        ["sh", "-ec", _CLONE],
        env,
        posixpath.normpath(f"clone/{posixpath.normpath('/' + folder)}"),
    )


def fetch(
    step: Step, url: str, checksum: str, options: Mapping[str, Any], holder: str, site: BuildScope
) -> tuple[list[str], str]:
    """Layers, which last as long as `holder`, and the path in them of what was fetched."""
    command, env, path = _job(step, url, checksum)
    env |= {"CHECKSUM": checksum, **options.get("env", {})}
    spec = make_spec(**{**options, "env": env, "workspace": None, "ro": [sys.base_prefix]})
    with running.sandbox(spec, None, site) as (box, handle):
        running.finish(step, box.start(command), handle, None)
        record = handle.history().capture(holder, durable=False)
    return origin.stack(record, state_dir(), "root"), f"{record['workspace']}/{path}"
