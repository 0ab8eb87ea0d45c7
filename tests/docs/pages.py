"""The pages of the manual, and the blocks, commands and links on them."""

import functools
import itertools
import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

TOP = Path(__file__).parents[2]
GENERATED = "<!-- Generated from the code by `python -m tests.docs.reference`. -->"
PAGES = [
    str(path.relative_to(TOP))
    for pattern in ("*.md", "docs/**/*.md", "examples/*.md")
    for path in sorted(TOP.glob(pattern))
]


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


@functools.cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((TOP / page).read_text())


def inline(page, *kinds):
    return [each for token in _tokens(page) for each in token.children or () if each.type in kinds]


def blocks(*languages):
    fences = [(page, token) for page in PAGES for token in _tokens(page) if token.type == "fence"]
    found = [Block(page, token.map[0] + 1, token.info, token.content) for page, token in fences]
    return [block for block in found if not languages or block.language in languages]


def output_of(block):
    """A pattern for the `text` block that follows it, in which an ellipsis stands for anything."""
    after = block.line + len(block.text.splitlines()) + 3
    shown = [each for each in blocks("text") if (each.page, each.line) == (block.page, after)]
    lines = [line.split("…") for each in shown for line in each.text.splitlines() if line != "…"]
    words = [[" +".join(map(re.escape, part.split())) for part in line] for line in lines]
    return r"(?:.*\n)*?".join(rf"^ *{'.*'.join(line)} *$" for line in words)


def anchors(page):
    """As GitHub names headings."""
    found = []
    for opening, heading in itertools.pairwise(_tokens(page)):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children).lower()
            found.append(re.sub(r"[^\w -]", "", text).replace(" ", "-"))
    return {f"{a}-{n}" if (n := found[:i].count(a)) else a for i, a in enumerate(found)}


def commands(block):
    """Each command of a shell block, with its comment and the lines that continue it."""
    lines = iter(block.text.splitlines())
    for command in lines:
        while re.search(r"(\\|(\||&&)\s*(#.*)?)\Z", command):
            command += "\n" + next(lines)
        if heredoc := re.search(r"<<'?(\w+)", command):
            while not command.endswith(f"\n{heredoc[1]}"):
                command += "\n" + next(lines)
        if command.strip():
            yield command
