"""Reading a Dockerfile, and refusing what we lack before anything runs. Nothing here does I/O."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import e2b_dockerfile_utils as syntax

from pinfold.build.expansion import Expander
from pinfold.spec.errors import ImageError, PinfoldError, printable
from pinfold.spec.text import decode as decode_text

MAX_BYTES = 4 << 20
MAX_LINES = 200_000
MAX_INSTRUCTIONS = 2000
MAX_WORDS = 20_000
MAX_DIRECTIVE = 4096
MAX_PATTERNS = 20_000
MAX_WILDCARDS = 8

# The flags of each instruction that takes any, and the values that we can honour.
_SWITCH = r"|true|false"
_COPYING = {"chown": r".+", "chmod": r".+", "link": _SWITCH, "exclude": r".+"}
_REPEATED = ("mount", "exclude")  # Their values are kept as lines.
_FLAGS = {
    "FROM": {"platform": r".+"},
    "RUN": {"network": r"default|none", "mount": r".+"},
    "COPY": {**_COPYING, "from": r".+", "parents": _SWITCH},
    "ADD": {**_COPYING, "checksum": r".+", "keep-git-dir": _SWITCH, "unpack": _SWITCH},
    "HEALTHCHECK": dict.fromkeys(
        ("interval", "timeout", "start-period", "start-interval"),
        r"0|([0-9]{1,9}(\.[0-9]+)?(ns|us|ms|s|m|h))+",
    )
    | {"retries": r"[0-9]{1,9}"},
}
_VERBATIM = ("RUN", "CMD", "ENTRYPOINT", "SHELL", "HEALTHCHECK", "MAINTAINER", "ONBUILD")
_FRONTEND = re.compile(r"\A(?:#[^=\n]*=.*\n)*?#[ \t]*syntax\s*=\s*(\S+)", re.IGNORECASE)
_LONG_DIRECTIVE = re.compile(rf"[^\S\n]*#[^\S\n]*\w+[^\S\n]*=.{{{MAX_DIRECTIVE}}}")
_KNOWN_FRONTEND = re.compile(r"(.*/)?docker/dockerfile(-upstream)?([:@].*)?")


class Heredoc(NamedTuple):
    name: str
    text: str  # As written, for a shell that is to read the `<<` itself.
    body: str
    expands: bool


class Step(NamedTuple):
    """One instruction. `args` of ENV and LABEL are name, value, sign, name, value, sign..."""

    name: str
    args: list[str]
    flags: dict[str, str]
    is_json: bool
    heredocs: list[Heredoc]
    text: str
    line: int
    expander: Expander

    def expand(self, word: str, variables: Mapping[str, str]) -> str:
        return self.expander.expand(word, variables)

    def document(self, heredoc: Heredoc, variables: Mapping[str, str]) -> str:
        if not heredoc.expands:
            return heredoc.body
        return self.expander.expand(heredoc.body, variables, document=True)

    def heredoc(self, word: str) -> Heredoc | None:
        """The document that `word` stands for, if it is a `<<NAME` and nothing else."""
        marker = syntax.parse_heredoc(word) if self.heredocs else None
        return next((h for h in self.heredocs if marker and h.name == marker.name), None)


class Stage(NamedTuple):
    start: Step
    name: str | None
    steps: list[Step]


class Dockerfile(NamedTuple):
    arguments: list[Step]  # The ARGs before the first FROM.
    stages: list[Stage]


def invalid(why: str) -> ImageError:
    return ImageError(why, "dockerfile_invalid")


def unsupported(what: str, hint: str = "") -> ImageError:
    return ImageError(f"{what} is not supported{hint and '; '}{hint}", "dockerfile_unsupported")


@contextmanager
def at(line: int) -> Iterator[None]:
    """Errors from within name this line."""
    try:
        yield
    except PinfoldError as error:
        if type(error).__module__ != PinfoldError.__module__:  # An edge has worded it already.
            raise
        raise type(error)(f"Dockerfile line {line}: {error}", error.code) from None


def decode(data: bytes, what: str) -> str:
    if len(data) > MAX_BYTES:
        raise invalid(f"{what} is larger than the limit of {MAX_BYTES:,} bytes")
    try:  # Bytes of older encodings are kept as they are, and so is a lone CR, as under Docker.
        text = decode_text(data, "surrogateescape", newline="")
    except UnicodeError:
        raise invalid(f"{what} is damaged UTF-16; save it as UTF-8") from None
    if "\0" in text:
        raise invalid(f"{what} has a NUL byte, so it is not text")
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")


def parse(data: bytes) -> Dockerfile:
    text = decode(data, "the Dockerfile")
    if text.count("\n") > MAX_LINES:
        raise invalid(f"the Dockerfile has more than the limit of {MAX_LINES:,} lines")
    if any(map(_LONG_DIRECTIVE.match, text.split("\n", 4)[:4])):  # There are three directives.
        raise invalid(f"a parser directive is over the limit of {MAX_DIRECTIVE:,} characters")
    if (frontend := _FRONTEND.match(text)) and not _KNOWN_FRONTEND.fullmatch(frontend[1]):
        with at(frontend[0].count("\n") + 1):
            raise unsupported(f"the syntax {printable(frontend[1], 200)}")
    try:
        tree = syntax.parse_dockerfile_ast(text)
    except syntax.DockerfileSyntaxError as error:
        with at(error.line or 1):
            raise invalid(printable(str(error).partition(": ")[2], 300)) from None
    except RecursionError:
        raise invalid("the Dockerfile nests brackets too deeply") from None
    if len(tree.instructions) > MAX_INSTRUCTIONS:
        raise invalid(f"the Dockerfile has over the limit of {MAX_INSTRUCTIONS:,} instructions")
    if sum(len(each.args) for each in tree.instructions) > MAX_WORDS:
        raise invalid(f"the Dockerfile has over the limit of {MAX_WORDS:,} arguments")
    found, expander = Dockerfile([], []), Expander(tree.escape_token)
    for instruction in tree.instructions:
        with at(instruction.start_line):
            _add(found, _step(instruction, expander))
    if not found.stages:
        raise invalid("the Dockerfile has no FROM")
    return found


def _add(found: Dockerfile, step: Step) -> None:
    if step.name == "FROM":
        named = len(step.args) == 3 and step.args[1].upper() == "AS"
        name = step.args[2].lower() if named else None
        if len(step.args) != 1 and not (name and re.fullmatch(r"[a-z][a-z0-9_.-]*", name)):
            raise invalid("write FROM IMAGE, or FROM IMAGE AS NAME with a name like build-1")
        if name and any(stage.name == name for stage in found.stages):
            raise invalid(f"there is already a stage named {name}")
        found.stages.append(Stage(step, name, []))
    elif found.stages:
        found.stages[-1].steps.append(step)
    elif step.name == "ARG":
        found.arguments.append(step)
    else:
        raise invalid(f"only ARG can come before the first FROM, not {step.name}")


def _step(parsed: syntax.DockerfileInstruction, expander: Expander) -> Step:
    heredocs = [
        Heredoc(
            h.name,
            h.content,
            syntax.chomp_heredoc_content(h.content) if h.chomp else h.content,
            h.expand,
        )
        for h in parsed.heredocs
    ]
    flags = _flags(parsed.name, parsed.flags)
    text, line = parsed.original.strip(), parsed.start_line
    step = Step(parsed.name, parsed.args, flags, parsed.json, heredocs, text, line, expander)
    _check(step)
    return step


def _flags(instruction: str, words: list[str]) -> dict[str, str]:
    flags: dict[str, str] = {}
    for word in words:
        name, _, value = word[2:].partition("=")
        allowed = _FLAGS.get(instruction, {}).get(name)
        if allowed is None:
            raise unsupported(f"{instruction} --{printable(name, 80)}")
        if not re.fullmatch(allowed, value):
            raise unsupported(f"{instruction} {printable(word, 80)}")
        if name in flags and name not in _REPEATED:
            raise invalid(f"--{name} is given twice")
        flags[name] = f"{flags[name]}\n{value}" if name in flags else value
    return flags


def _check(step: Step) -> None:
    name, args = step.name, step.args
    if name == "ONBUILD":
        triggered([trigger(step)], step.line)
        return
    if not args and not (step.is_json and name in ("CMD", "ENTRYPOINT")):
        raise invalid(f"{name} needs an argument")
    if any("\0" in arg for arg in args):
        raise invalid(f"{name} has a NUL character")
    if name in ("COPY", "ADD") and len(args) < 2:
        raise invalid(f"{name} needs a source and a destination")
    if name == "SHELL" and not step.is_json:
        raise invalid('SHELL takes a JSON list, such as ["bash", "-c"]')
    if name == "HEALTHCHECK" and (args[0].upper(), len(args) > 1) not in (
        ("CMD", True),
        ("NONE", False),
    ):
        raise invalid("write HEALTHCHECK CMD COMMAND, or HEALTHCHECK NONE")
    for word in () if name in _VERBATIM else args:
        step.expander.check(word)


def trigger(step: Step) -> str:
    """An ONBUILD's instruction, as an image stores it."""
    return step.text[len("ONBUILD") :].strip()


def triggered(triggers: list[str], line: int) -> list[Step]:
    """The steps of a base image's triggers, which count as being on that line."""
    for text in triggers:
        if (name := "".join(str(text).upper().split()[:1])) in (
            "",
            "ONBUILD",
            "FROM",
            "MAINTAINER",
        ):
            raise invalid(f"ONBUILD cannot be followed by {name or 'nothing'}")
    stage, *more = parse(
        "\n".join(["FROM scratch", *triggers]).encode(errors="surrogateescape")
    ).stages
    if more:
        raise invalid("ONBUILD cannot be followed by FROM")
    return [step._replace(line=line) for step in stage.steps]


class Ignored:
    """The rules of a .dockerignore."""

    def __init__(self, text: str) -> None:
        patterns = [line for line in text.split("\n") if line.strip() and line[0] != "#"]
        try:
            if len(patterns) > MAX_PATTERNS:
                raise ValueError(f"it has more than the limit of {MAX_PATTERNS:,} patterns")
            for pattern in patterns:  # Matching backtracks at each wildcard.
                if len(pattern) > 4096 or len(re.findall(r"\*\*?", pattern)) > MAX_WILDCARDS:
                    raise ValueError(
                        f"{pattern[:80]} is longer than a path, or has over {MAX_WILDCARDS} of *"
                    )
            self._matcher = syntax.PatternMatcher(patterns)
        except ValueError as error:
            raise invalid(f".dockerignore: {printable(str(error), 300)}") from None
        self._any = bool(self._matcher.patterns)

    def hides(self, path: str) -> bool:
        return self._any and self._matcher.matches(path)

    def may_show_within(self, folder: str) -> bool:
        return self._matcher.may_match_under(folder)
