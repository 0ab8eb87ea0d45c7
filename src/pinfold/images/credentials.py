"""Logins from Docker's and Podman's files and helpers. No error repeats what they hold."""

from __future__ import annotations

import base64
import json
import os
import re
import subprocess
from typing import Any

from pinfold.images.reference import HUB, canonical_registry
from pinfold.kernel import atfork
from pinfold.spec.errors import ImageError, printable

MAX_FILE = 16 << 20
HELPER_SECONDS = 120  # Long enough to unlock a keyring.
_VARIABLE = "DOCKER_AUTH_CONFIG"
_HUB_KEY = "https://index.docker.io/v1/"


class Login:
    """What we can show to one registry. `source` says where it came from, or why there is none."""

    def __init__(
        self, source: str, user: str = "", password: str = "", refresh: str = "", token: str = ""
    ) -> None:
        self.source = source
        self.refresh = refresh
        self.token = token
        pair = f"{user}:{password}".encode(errors="replace")
        self.basic = "Basic " + base64.b64encode(pair).decode() if user or password else ""
        self.secrets = (self.basic[6:], password, refresh, token)

    def __bool__(self) -> bool:
        return bool(self.basic or self.refresh or self.token)


def docker_folder() -> str:
    return os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")


def find_login(registry: str, repository: str = "") -> Login:
    """The first that any source has. If none has one, it says why Docker's file has not."""
    docker = os.path.join(docker_folder(), "config.json")
    given = _parse(os.fsencode(os.environ.get(_VARIABLE, "")), _VARIABLE)
    if found := _login_in(given, _VARIABLE, registry, repository):
        return found
    own = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    podmans = [
        f"{top}/containers/auth.json" for top in (os.environ.get("XDG_RUNTIME_DIR"), own) if top
    ]
    logins = {}
    for path in filter(None, [os.environ.get("REGISTRY_AUTH_FILE"), docker, *podmans]):
        logins[path] = _login_in(_read(path), path, registry, repository)
        if logins[path]:
            return logins[path]
    return logins[docker]


def _login_in(config: dict[str, Any], path: str, registry: str, repository: str) -> Login:
    helper = _entry(config, "credHelpers", registry, repository, path)
    helper = config.get("credsStore") if helper is None else helper
    missing = Login(f"{path} has no login for it")
    if helper:
        if not isinstance(helper, str) or not re.fullmatch(r"[\w.-]+", helper):
            raise _invalid(path, "a credential helper's name is not a plain word")
        found = _ask(f"docker-credential-{helper}", _HUB_KEY if registry == HUB else registry)
        if found:
            return found
        # A config copied from a desktop names a helper that is absent. Public images still pull.
        missing = found
    entry = _entry(config, "auths", registry, repository, path)
    return (_from_file(entry, path) if entry else missing) or missing


def _invalid(path: str, why: str) -> ImageError:
    return ImageError(f"cannot use {printable(path)}: {why}", "registry_config")


def _read(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE + 1)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise _invalid(path, str(error.strerror)) from None
    return _parse(data, path)


def _parse(data: bytes, path: str) -> dict[str, Any]:
    if len(data) > MAX_FILE:
        raise _invalid(path, "it is over the limit of 16 MiB")
    try:
        # From bytes, json tells UTF-8 from UTF-16 and passes over a byte order mark.
        config = json.loads(data) if data.strip() else {}
    except json.JSONDecodeError as error:
        raise _invalid(path, f"it is not valid JSON at line {error.lineno}") from None
    except (ValueError, RecursionError):
        raise _invalid(path, "it is not JSON in UTF-8") from None
    if not isinstance(config, dict):
        raise _invalid(path, "it is not a JSON object")
    return config


def _entry(config: dict[str, Any], section: str, registry: str, repository: str, path: str) -> Any:
    """That of the longest key that covers the repository. A URL's path is no scope."""
    table = config.get(section) or {}
    if not isinstance(table, dict):
        raise _invalid(path, f"'{section}' is not an object")
    found = []
    for key, value in table.items():
        host, _, scope = key.rpartition("://")[2].strip("/").partition("/")
        scope = "" if "://" in key or scope in ("v1", "v2") else scope
        if canonical_registry(host) == canonical_registry(registry) and f"{repository}/".startswith(
            scope and f"{scope}/"
        ):
            found.append((len(scope), key == registry, value))
    return max(found, key=lambda each: each[:2])[2] if found else None


def _from_file(entry: object, path: str) -> Login:
    names = ("auth", "username", "password", "identitytoken", "registrytoken")
    values = [entry.get(name) or "" for name in names] if isinstance(entry, dict) else [None]
    if not all(isinstance(value, str) for value in values):
        raise _invalid(path, "an entry of 'auths' is not an object of strings")
    auth, user, password, refresh, token = map(str, values)
    if auth:
        try:
            user, password = base64.b64decode(auth.strip() + "==").decode().split(":", 1)
        except ValueError:
            raise _invalid(path, "an 'auth' is not USER:PASSWORD in base64") from None
        # `echo USER:PASSWORD | base64` is how people write these by hand.
        password = password.rstrip("\r\n\0")
    return Login(path, user, password, refresh, token)


def _ask(program: str, server: str) -> Login:
    try:
        done = atfork.run([program, "get"], server.encode(), HELPER_SECONDS)
    except FileNotFoundError:
        return Login(f"{program} is not installed")
    except OSError as error:
        return Login(f"{program} cannot be run: {error.strerror}")
    except subprocess.TimeoutExpired:
        return Login(f"{program} did not answer in {HELPER_SECONDS} seconds")
    if done.returncode:
        if b"credentials not found" in done.stdout + done.stderr:
            return Login(f"{program} has no login for it")
        return Login(f"`{program} get` failed with status {done.returncode}")
    try:
        answer = json.loads(done.stdout)
        user, secret = str(answer["Username"]), str(answer["Secret"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return Login(f"`{program} get` gave no Username and Secret")
    if not secret:
        return Login(f"{program} has no login for it")
    return Login(program, refresh=secret) if user == "<token>" else Login(program, user, secret)
