"""Which of the files in a git directory may go from a sandbox to the host.

Names are relative to the git directory. What is not named here is data.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    class Setup(TypedDict):
        """One mirrored git directory."""

        host: str
        common: str  # Where its objects are.
        checkout: str
        inode: int
        bound: list[str]  # Names that are mounts, or that each side keeps to itself.
        sealed: list[str]  # Names that the host's git obeys here, beyond the usual ones.
        gitlinks: list[str]  # The submodules that are guarded.
        writable: list[str]
        views: list[tuple[str, str]]  # Each writable place inside, with its path on the host.
        has_git: bool  # Whether the host has git, to judge files with.
        own: list[str]  # Settings that Pinfold has given the sandbox's config.


ROLLED_BACK = "rolled-back"  # Beside the mirrors, a link to what they must now leave alone.
CONFIGS = ("config", "config.worktree")
# They run programs, or lead git to another repository, whose config it would then obey.
OBEYED = (
    "hooks",
    "commondir",
    "remotes",
    "branches",
    "objects/info/alternates",
    "objects/info/http-alternates",
)
# Directories that hold something which must be looked at. Any other is bound from the host.
MIRRORED = (*OBEYED, "info", "modules", "worktrees", "rebase-merge", "rebase-apply", "sequencer")
_STRATEGIES = (b"ort", b"recursive", b"resolve", b"octopus", b"ours", b"subtree")


def fold(name: str) -> str:
    """A name as the most forgiving file system would take it."""
    return "/".join(part.rstrip(". ") for part in name.casefold().split("/"))


def is_under(name: str, tops: tuple[str, ...]) -> bool:
    return any(name == top or name.startswith(f"{top}/") for top in tops)


def is_misspelled(name: str) -> bool:
    """Whether some file system would take it for a name that has a rule, though it is not."""
    folded = fold(name)
    top = folded.partition("/")[0]
    if top == "head":
        return name != "HEAD"
    ruled = top in (*CONFIGS, "index", "gitdir", "modules", "worktrees", "objects")
    return (ruled and name.partition("/")[0] != top) or "~" in top


def modes(name: str) -> int:
    """The bits of its mode that a file keeps. A pointer can make any directory a git directory."""
    return 0o666 if "hooks" in fold(name).split("/") else 0o777


def is_vetted(name: str) -> bool:
    return _vetter(name) is not None


def vet(name: str, content: bytes, trusted: bytes) -> bytes | None:
    """What the host may have of a file, if anything. `trusted` is what it has there now."""
    match _vetter(name):
        case "head":  # Without a valid one, git would look for a repository elsewhere.
            return content if content.startswith(b"ref: refs/") or _is_id(content) else None
        case "todo":
            known = set(trusted.split(b"\n"))
            return b"\n".join(
                b"# " + line if line.lstrip().startswith((b"x", b"exec")) and line not in known
                else line
                for line in content.split(b"\n")
            )  # fmt: skip
        case "strategy":  # Any other is the name of a program.
            harmless = content.strip() in _STRATEGIES
        case "options":
            harmless = all(map(_is_plain_option, content.split(b"\n")))
        case "arguments":
            harmless = not content.strip()
        case "section":  # A branch may be named "config", and a pointer may make it one.
            harmless = b"[" not in content
        case _:
            harmless = False
    return content if harmless or content == trusted else None


def _vetter(name: str) -> str | None:
    if name == "HEAD":
        return "head"
    folder, _, leaf = fold(name).rpartition("/")
    match folder.rpartition("/")[2], leaf:
        case ("rebase-merge", "git-rebase-todo") | ("sequencer", "todo"):
            return "todo"
        case "rebase-merge", "strategy":
            return "strategy"
        case "sequencer", "opts":
            return "options"
        case "rebase-apply", "apply-opt":
            return "arguments"
        case _, "config" | "config.worktree":
            return "section"
        case (_, "commondir") | ("info", "alternates"):
            return "pointer"
    return None


def _is_id(content: bytes) -> bool:
    word = content.removesuffix(b"\n")
    return len(word) in (40, 64) and not word.strip(b"0123456789abcdef")


def _is_plain_option(line: bytes) -> bool:
    key, _, value = (part.strip() for part in line.partition(b"="))
    if key.lower() == b"strategy":
        return value in _STRATEGIES
    return line in (b"", b"[options]") or key.replace(b"-", b"").isalpha()
