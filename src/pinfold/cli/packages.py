"""`--allow-packages`: the indexes that the user's own pip, npm, cargo and apt say that they use.

These run on the host. So none comes from, or starts in, a directory that a sandbox can write.
"""

from __future__ import annotations

import ast
import glob
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from pinfold.cli.messages import say
from pinfold.rootfs.mount import within
from pinfold.spec.errors import InvalidError, printable
from pinfold.spec.network import SCHEME_PORTS, format_endpoint, parse_host

_PATIENCE = 20
# pip's default index serves its files from a second host, which no command of pip's prints.
_PIP_DEFAULTS = """
import glob, sys
try:
    import pip
except ImportError:
    import ensurepip
    sys.path += glob.glob(ensurepip.__path__[0] + "/_bundled/pip-*.whl")
from pip._internal.models.index import PyPI
print(PyPI.simple_url, "https://" + PyPI.file_storage_domain)
"""
_MANIFEST = '[package]\nname = "a"\nversion = "0.0.0"\n[lib]\npath = "a"\n[dependencies]\nb = "1"\n'


@dataclass
class _Found:
    """`env` and `ro` point the sandbox's own tool at the same `urls`."""

    urls: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    ro: list[str] = field(default_factory=list)


class _Host:
    def __init__(self, writable: list[str]) -> None:
        self._writable = writable
        entries = os.environ.get("PATH", "").split(":")
        self._path = ":".join(each for each in entries if each[:1] == "/" and self.is_safe(each))

    def is_safe(self, path: str) -> bool:
        places = (path, os.path.realpath(path))
        return not any(
            within(place, top) for top in self._writable if top != "/" for place in places
        )

    def run(self, program: str, *arguments: str, errors: bool = False, **env: str) -> str:
        """What it prints, which is nothing if it is not installed."""
        if not (path := shutil.which(program, path=self._path)) or not self.is_safe(path):
            return ""
        try:
            done = subprocess.run(
                [path, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd="/",
                env={**os.environ, "PATH": self._path, **env},
                timeout=_PATIENCE,
            )
        except (OSError, subprocess.TimeoutExpired):
            say(f"allow-packages leaves out {program}, which did not answer")
            return ""
        return os.fsdecode(done.stderr if errors else done.stdout)


def _without_login(url: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", url)


def _pip(host: _Host) -> _Found:
    values = {}
    for line in (host.run("pip3", "config", "list") or host.run("pip", "config", "list")).split(
        "\n"
    ):
        key, _, value = line.partition("=")
        if key.endswith(("index-url", "trusted-host")):
            values[key] = ast.literal_eval(value).split()

    def chosen(name: str) -> list[str]:
        keys = (f"{scope}.{name}" for scope in (":env:", "install", "global"))
        return next((values[key] for key in keys if key in values), [])

    index, extra = chosen("index-url")[:1], chosen("extra-index-url")
    default = host.run("python3", "-I", "-c", _PIP_DEFAULTS).split()
    default = default or host.run(sys.executable, "-I", "-c", _PIP_DEFAULTS).split()
    found = _Found(index + extra)
    if not index or {url.rstrip("/") for url in found.urls} & {*default}:
        found.urls += default
    names = {"PIP_INDEX_URL": index, "UV_DEFAULT_INDEX": index, "PIP_EXTRA_INDEX_URL": extra}
    names |= {"UV_EXTRA_INDEX_URL": extra, "PIP_TRUSTED_HOST": chosen("trusted-host")}
    found.env = {name: " ".join(value) for name, value in names.items() if value}
    return found


def _npm(host: _Host) -> _Found:
    # Its JSON leaves out a URL that has a login.
    said = host.run("npm", "config", "list", "--long", "--no-update-notifier")
    wanted = dict(re.findall(r'^((?:@[\w.-]+:)?registry) = "([^"]+)"', said, re.MULTILINE))
    return _Found([*wanted.values()], {f"npm_config_{key}": url for key, url in wanted.items()})


def _cargo(host: _Host) -> _Found:
    # cargo names the index in use only when it cannot reach it. No connection is made.
    offline = {"CARGO_HTTP_PROXY": "none://none", "CARGO_NET_RETRY": "0", "no_proxy": "-"}
    with tempfile.TemporaryDirectory(prefix="pinfold-") as folder:
        with open(manifest := f"{folder}/Cargo.toml", "w") as file:
            file.write(_MANIFEST + "[workspace]\n")
        said = host.run("cargo", "fetch", "--manifest-path", manifest, errors=True, **offline)
    if not said:
        return _Found()
    found = _Found(re.findall(r"`(https?://[^`\s]+/)(?:config\.json|1/b)`", said)[:1])
    asked = "-Zunstable-options", "config", "get", "--format", "json"
    settings = json.loads(text := host.run("cargo", *asked, RUSTC_BOOTSTRAP="1") or "{}")
    for name, registry in settings.get("registries", {}).items():
        if (index := registry.get("index", "")).startswith("sparse+"):
            found.urls.append(index.removeprefix("sparse+"))
            found.env[f"CARGO_REGISTRIES_{name.upper().replace('-', '_')}_INDEX"] = index
    home = os.environ.get("CARGO_HOME") or os.path.expanduser("~/.cargo")
    found.urls += [url for index in list(found.urls) for url in _downloads(index, home)]
    if "source" in settings and os.path.isfile(config := f"{home}/config.toml"):
        if re.search(r'"(token|secret-key)"|://[^/"]*@', text):
            say(f"allow-packages leaves out {printable(config)}, which has a login")
        else:  # No environment variable replaces a source.
            found.ro.append(config)
    return found


def _downloads(index: str, cargo_home: str) -> list[str]:
    """Where a cargo index keeps its crates: as cargo has noted it, or else as the index says."""
    import httpx2

    noted = glob.glob(f"{glob.escape(cargo_home)}/registry/index/{urlsplit(index).hostname}-*")
    try:
        for path in filter(os.path.isfile, (f"{folder}/config.json" for folder in noted)):
            with open(path, "rb") as file:
                return [str(json.load(file)["dl"])]
        reply = httpx2.get(f"{index.rstrip('/')}/config.json", timeout=5, follow_redirects=True)
        return [str(reply.json()["dl"])]
    except (httpx2.HTTPError, OSError, ValueError, KeyError, TypeError):
        say(
            f"allow-packages cannot learn where {printable(_without_login(index))} keeps its crates"
        )
        return []


def _apt(host: _Host) -> _Found:
    said = host.run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    return _Found(said.split())


def _endpoint(url: str) -> str | None:
    parts = urlsplit(url)
    if parts.scheme not in SCHEME_PORTS or not parts.hostname:
        return None  # Such as a directory.
    return format_endpoint(parse_host(parts.hostname), parts.port or SCHEME_PORTS[parts.scheme])


def with_indexes(settings: dict[str, Any], writable: list[str]) -> dict[str, Any]:
    """The settings, with the indexes allowed. The user's own variables win."""
    if settings.get("network") in ("deny", "host"):
        raise InvalidError(f"allow-packages cannot be used with network {settings['network']}")
    host, more = _Host(writable), dict[str, list[str]](allow=[], env=[], ro=[])
    with ThreadPoolExecutor() as pool:
        asked = {tool.__name__[1:]: pool.submit(tool, host) for tool in (_pip, _npm, _cargo, _apt)}
    for name, answer in asked.items():
        try:
            found = answer.result()
            more["allow"] += [*filter(None, map(_endpoint, found.urls))]
        except (ValueError, SyntaxError, TypeError, AttributeError, InvalidError):
            message = f"allow-packages cannot read the indexes of {name}; check its configuration"
            raise InvalidError(message) from None
        more["env"] += [f"{key}={_without_login(value)}" for key, value in found.env.items()]
        more["ro"] += found.ro if settings.get("filesystem") != "host" else []
        if any(_without_login(url) != url for url in found.urls):
            say(f"the login in {name}'s index URL stays outside; --secret lets the sandbox use one")
    if not more["allow"]:
        raise InvalidError("allow-packages found no index: it asks pip, npm, cargo and apt")
    return settings | {k: [*dict.fromkeys(v), *settings.get(k, ())] for k, v in more.items() if v}
