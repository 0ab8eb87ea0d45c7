"""The instructions that change an image's config and no file."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from typing import Any

from pinfold.build.dockerfile import Step, invalid, trigger
from pinfold.images.model import DEFAULT_PATH
from pinfold.spec.errors import printable

_NANOSECONDS = {"ns": 1, "us": 1e3, "ms": 1e6, "s": 1e9, "m": 60e9, "h": 3600e9}


class StageConfig:
    """A stage's OCI config `document` so far, and the ARGs that it has declared."""

    def __init__(self, document: dict[str, Any], arguments: Mapping[str, str]) -> None:
        self.document = document
        self.arguments = dict(arguments)
        self._run: dict[str, Any] = document.get("config") or {}
        document["config"] = self._run
        self._own_command = False
        self._set_env({"PATH": DEFAULT_PATH} | self.env)

    @property
    def env(self) -> dict[str, str]:
        pairs = (item.partition("=") for item in self._run.get("Env") or ())
        return {name: value for name, sign, value in pairs if name and sign}

    @property
    def variables(self) -> dict[str, str]:
        return self.arguments | self.env

    @property
    def user(self) -> str:
        return self._run.get("User") or "0"

    @property
    def workdir(self) -> str:
        return absolute("/", self._run.get("WorkingDir") or "/")

    def command(self, args: list[str], is_json: bool) -> list[str]:
        return args if is_json else [*(self._run.get("Shell") or ("/bin/sh", "-c")), *args]

    def apply(self, step: Step) -> None:
        run = self._run
        match step.name:
            case "ENV":
                self._set_env(self.env | self._pairs(step))
            case "LABEL":
                self._merge("Labels", self._pairs(step))
            case "USER":
                run["User"] = self._words(step)[0]
            case "WORKDIR":
                run["WorkingDir"] = absolute(self.workdir, self._words(step)[0])
            case "STOPSIGNAL":
                run["StopSignal"] = _signal(self._words(step)[0])
            case "VOLUME":
                self._merge("Volumes", {path: {} for path in self._words(step)})
            case "EXPOSE":
                exposed: dict[str, Any] = {}
                for ports in map(_ports, " ".join(self._words(step)).split()):
                    step.expander.spend(len(ports))
                    exposed |= {port: {} for port in ports}
                self._merge("ExposedPorts", exposed)
            case "ONBUILD":
                run["OnBuild"] = [*(run.get("OnBuild") or ()), trigger(step)]
            case "SHELL":
                run["Shell"] = step.args
            case "CMD":
                run["Cmd"], self._own_command = self.command(step.args, step.is_json), True
            case "ENTRYPOINT":
                run["Entrypoint"] = self.command(step.args, step.is_json)
                if not self._own_command:  # The base's was meant for the base's entrypoint.
                    run.pop("Cmd", None)
            case "HEALTHCHECK":
                run["Healthcheck"] = _health_check(step)
            case "MAINTAINER":
                self.document["author"] = step.args[0]
            case _:
                raise AssertionError(f"{step.name} is no setting")

    def label(self, labels: Mapping[str, str]) -> None:
        self._merge("Labels", dict(labels))

    def _words(self, step: Step) -> list[str]:
        variables = self.variables
        return [step.expand(word, variables) for word in step.args]

    def _pairs(self, step: Step) -> dict[str, str]:
        words = self._words(step)
        if not all(words[::3]):
            raise invalid(f"{step.name} has an empty name")
        return dict(zip(words[::3], words[1::3], strict=True))

    def _set_env(self, env: dict[str, str]) -> None:
        self._run["Env"] = [f"{name}={value}" for name, value in env.items()]

    def _merge(self, key: str, more: dict[str, Any]) -> None:
        self._run[key] = (self._run.get(key) or {}) | more


def absolute(folder: str, path: str) -> str:
    return posixpath.normpath("/" + posixpath.join(folder, path).lstrip("/"))


def _signal(word: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9+-]+", word):
        raise invalid(f"'{printable(word, 80)}' is not a signal")
    return word


def _ports(word: str) -> list[str]:
    """As with Docker, a host's port before a colon says nothing about the image."""
    inside = re.sub(r"^(?:[0-9.]+:)?[0-9-]*:", "", word.lower())
    match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?(?:/(tcp|udp|sctp))?", inside)
    if not match or not int(match[1]) <= int(match[2] or match[1]) <= 65535:
        raise invalid(f"'{printable(word, 80)}' is not a port like 80, 53/udp or 8000-8010")
    numbers = range(int(match[1]), int(match[2] or match[1]) + 1)
    return [f"{number}/{match[3] or 'tcp'}" for number in numbers]


def _health_check(step: Step) -> dict[str, Any]:
    kind = "CMD" if step.is_json else "CMD-SHELL"
    check: dict[str, Any] = {"Test": [kind, *step.args[1:]] if step.args[1:] else ["NONE"]}
    for flag, value in step.flags.items():
        parts = re.findall(r"([0-9.]+)([a-z]+)", value)
        span = round(sum(float(count) * _NANOSECONDS[unit] for count, unit in parts))
        check[flag.title().replace("-", "")] = int(value) if flag == "retries" else span
    return check
