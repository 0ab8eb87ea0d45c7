"""Which settings are harmless: they name no program, hold no secret, and lead to no other file."""

from __future__ import annotations

import os

from pinfold.rootfs.mount import follow_links, within
from pinfold.spec.errors import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence

    from pinfold.rootfs.git.config import Entry

    Settings = Mapping[str, tuple[str, ...]]

# In each list, * stands for a subsection.
_PREFERENCES = frozenset(
    """
    user.name user.email user.useconfigonly author.name author.email committer.name committer.email
    init.defaultbranch core.autocrlf core.eol core.safecrlf core.whitespace core.quotepath
    core.abbrev core.commentchar core.ignorecase core.filemode core.symlinks core.precomposeunicode
    core.logallrefupdates color.ui commit.verbose commit.cleanup log.date log.decorate log.follow
    branch.autosetupmerge branch.autosetuprebase branch.sort tag.sort checkout.defaultremote
    pull.rebase pull.ff push.default push.autosetupremote push.followtags fetch.prune
    merge.ff merge.conflictstyle merge.renames merge.renamelimit merge.log
    rebase.autosquash rebase.autostash rebase.updaterefs rerere.enabled rerere.autoupdate
    diff.algorithm diff.renames diff.renamelimit diff.colormoved diff.mnemonicprefix
    status.short status.branch apply.whitespace i18n.commitencoding gc.auto maintenance.auto
    """.split()  # noqa: SIM905
)
_REPOSITORY = frozenset(
    """
    branch.*.merge branch.*.rebase branch.*.description branch.*.vscode-merge-base
    remote.*.fetch remote.*.tagopt remote.*.prune remote.*.gh-resolved
    remote.*.promisor remote.*.partialclonefilter
    submodule.active submodule.*.active submodule.*.branch lfs.repositoryformatversion lfs.*.access
    core.sparsecheckout core.sparsecheckoutcone extensions.worktreeconfig
    """.split()  # noqa: SIM905
)
# What a repository is. It is taken only from one that the sandbox made.
_LAYOUT = (
    "core.repositoryformatversion",
    "core.bare",
    "extensions.objectformat",
    "extensions.refstorage",
    "extensions.relativeworktrees",
    "receive.denynonfastforwards",
    "core.sharedrepository",
    "remote.*.mirror",
)
_URLS = ("remote.*.url", "remote.*.pushurl", "submodule.*.url")
_REMOTES = ("branch.*.remote", "branch.*.pushremote", "remote.pushdefault")
_SCHEMES = ("https", "http", "ssh", "git", "git+ssh", "ssh+git")
# The user's own files that git reads, with where it looks for them by default.
_USER_FILES = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}


def _pattern(key: str) -> str:
    section, _, rest = key.partition(".")
    return f"{section}.*.{rest.rpartition('.')[2]}" if "." in rest else key


class Judge:
    """Decides on a sandbox's changes to one config file.

    `writable` are the host's folders that the sandbox can write. `start` is the folder from which
    git takes a relative URL, if that is known. `first` is what the file had at first, or None if
    the sandbox made it.
    """

    def __init__(
        self, git_dir: str, start: str, writable: Sequence[str], first: Settings | None
    ) -> None:
        self._git_dir, self._start, self._writable, self._first = git_dir, start, writable, first

    def allowed(self, changes: Settings, host: Settings) -> set[str]:
        """The keys of `changes` that the host's file, which has `host`, may take."""
        keys = {key for key, values in changes.items() if self._is_harmless(key, values)}
        result = {**host, **{key: changes[key] for key in keys}}
        for key, values in changes.items():
            # git takes a name that is no remote's for a path.
            known = all(name == "." or result.get(f"remote.{name}.url") for name in values)
            if _pattern(key) in _REMOTES and known:
                keys.add(key)
        return keys

    def _is_harmless(self, key: str, values: tuple[str, ...]) -> bool:
        pattern = _pattern(key)
        if pattern in _URLS:
            # Moving a remote of the user's would send their next push to a stranger.
            first = self._first or {}
            fixed = first.get(key) or first.get(key.removesuffix("pushurl") + "url")
            if values and fixed and pattern != "submodule.*.url":
                return values == fixed
            return all(map(self._is_safe_url, values))
        if key == "index.sparse":  # A sparse index takes gitlinks from trees, which can be forged.
            return set(values) <= {"false"}
        if self._first is None and key == "core.worktree":
            places = (os.path.realpath(os.path.join(self._git_dir, value)) for value in values)
            return all(self._is_writable(p) and ".git" not in p.split("/") for p in places)
        if self._first is None and pattern in _LAYOUT:
            return True
        return pattern in _PREFERENCES or pattern in _REPOSITORY or key.startswith("advice.")

    def _is_writable(self, path: str) -> bool:
        return any(within(path, folder) for folder in self._writable)

    def _is_safe_url(self, url: str) -> bool:
        """A push to a path runs that repository's hooks, and an unknown scheme names a helper."""
        if not url or not url.isprintable() or url[0] in "-~":
            return False
        scheme, found, rest = url.partition("://")
        if found and scheme != "file":
            return scheme in _SCHEMES and not rest.startswith("-")
        if not found and ":" in url.partition("/")[0]:
            return "::" not in url  # As scp has it.
        if found and ("%" in rest or not rest.startswith("/")):
            return False
        path = os.path.join(self._start, rest if found else url).rstrip("/")
        if not path.startswith("/"):
            return False
        for candidate in (path, f"{path}.git"):
            real, links = follow_links(candidate)
            for step in (real, *(link.dest for link in links)):
                if self._is_writable(step) or within(step, "/proc") or within(step, "/dev"):
                    return False
        return True


def withheld(keys: list[str]) -> str:
    more = f" and {len(keys) - 10} more" if len(keys) > 10 else ""
    names = ", ".join(printable(key, 100) for key in keys[:10]) + more
    return f"did not get these settings from the sandbox, as they may not be harmless: {names}"


def render(settings: Iterable[tuple[str, str]]) -> str:
    """A config file."""
    lines, last = [], None
    for key, value in settings:
        head, _, name = key.rpartition(".")
        section, dotted, subsection = head.partition(".")
        if head != last:
            lines.append(f"[{section} {_quoted(subsection)}]\n" if dotted else f"[{section}]\n")
        lines.append(f"\t{name} = {_quoted(value)}\n")
        last = head
    return "".join(lines)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def of_the_user(entries: Iterable[Entry], programs: bool) -> list[tuple[str, str]]:
    """The user's own settings that come inside. `programs` is whether the host's are there."""
    return [
        (key, value)
        for scope, _, key, value in entries
        if scope in ("system", "global")
        and value.isprintable()
        and (
            key in _PREFERENCES
            or key.startswith("advice.")
            # One for the shell, or one with options for git itself, may hold a token.
            or (key.startswith("alias.") and value[:1].isalpha() and "://" not in value)
            or (key.startswith("filter.lfs.") and programs)
        )
    ]


def files_of_the_user(entries: Iterable[Entry]) -> dict[str, str]:
    """Where the user's global ignore and attributes files would be, by the key that names each."""
    base = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    paths = {key: f"{base}/git/{name}" for key, name in _USER_FILES.items()}
    paths |= {k: v for scope, _, k, v in entries if k in paths and scope in ("system", "global")}
    expanded = {key: os.path.expanduser(path) for key, path in paths.items()}
    return {key: path for key, path in expanded.items() if path.startswith("/")}
