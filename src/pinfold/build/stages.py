"""Which stages a build needs, and what each FROM and --from means. Nothing here does I/O."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping

from pinfold.build import mounts
from pinfold.build.dockerfile import Dockerfile, Step, at, invalid, unsupported
from pinfold.images import manifest, reference
from pinfold.spec.errors import InvalidError, printable


def declare(
    step: Step,
    arguments: dict[str, str],
    env: Mapping[str, str],
    given: Mapping[str, str],
    shared: Mapping[str, str],
) -> None:
    """An ARG's value is the one `given`, or its default, or that of the ARG before the FROMs."""
    variables = ChainMap(dict(env), arguments)
    for word in step.args:
        name, sign, default = word.partition("=")
        if not name:
            raise invalid("ARG has an empty name")
        if name in given:
            arguments[name] = given[name]
        elif sign:
            arguments[name] = step.expand(default, variables)
        elif name in shared:
            arguments[name] = shared[name]


class BuildPlan:
    def __init__(self, file: Dockerfile, given: Mapping[str, str], target: str | None) -> None:
        self.stages = file.stages
        self.given = given
        architecture = manifest.host_architecture()
        self._platform = f"linux/{architecture}"
        about = {"PLATFORM": self._platform, "OS": "linux", "ARCH": architecture, "VARIANT": ""}
        self.shared = {side + k: v for side in ("BUILD", "TARGET") for k, v in about.items()}
        for step in file.arguments:
            with at(step.line):
                declare(step, self.shared, {}, given, {})
        steps = [*file.arguments, *(step for stage in self.stages for step in stage.steps)]
        self.declared = {w.partition("=")[0] for s in steps if s.name == "ARG" for w in s.args}
        self.order = self._needed(self._target(target))
        self.length = sum(1 + len(self.stages[index].steps) for index in self.order)

    def _named(self, name: str) -> int | None:
        return next((n for n, stage in enumerate(self.stages) if stage.name == name.lower()), None)

    def _target(self, target: str | None) -> int:
        index = len(self.stages) - 1 if target is None else self._named(target)
        if index is None:
            names = ", ".join(stage.name for stage in self.stages if stage.name) or "none"
            shown = printable(target or "", 80)
            raise InvalidError(f"the Dockerfile has no stage '{shown}'; it has: {names}")
        return index

    def _needed(self, target: int) -> list[int]:
        needed = {target}
        for index in range(target, -1, -1):
            stage = self.stages[index]
            for step in (stage.start, *stage.steps) if index in needed else ():
                with at(step.line):
                    names = [step.args[0] if step.name == "FROM" else step.flags.get("from")]
                    names += [options.get("from") for options in mounts.parse(step)]
                    found = [self.source(step, name, index) for name in names if name]
                needed |= {source for source in found if isinstance(source, int)}
        return sorted(needed)

    def source(self, step: Step, word: str, own: int) -> int | str:
        """A stage's index or an image's name, for a FROM or a --from in the stage `own`."""
        copies, name = step.name != "FROM", step.expand(word, self.shared)
        platform = step.expand(step.flags.get("platform", ""), self.shared)
        if platform and "/".join(platform.split("/")[:2]) != self._platform:
            hint = f"this machine is {self._platform}"
            raise unsupported(f"FROM --platform={printable(platform, 80)}", hint)
        numbered = copies and name.isdecimal() and len(name) < 10
        index = int(name) if numbered else self._named(name)
        if index is not None and index < own:
            return index
        if index is not None and copies:
            raise invalid(f"--from={name} is not an earlier stage")
        if not reference.id_prefix(name):
            reference.parse(name)
        return name
