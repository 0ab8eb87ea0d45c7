"""Makes the copy that `host_config` describes. This runs seldom, so it may import what it likes.

Only what every user of the host may read is considered, and of that:

| A file that is                        | Is copied                                  |
|---------------------------------------|--------------------------------------------|
| in `_LISTED`, as its package made it  | as it is                                   |
| in `_LISTED`, and generated or edited | less anything that looks like a credential |
| elsewhere, as its package made it     | unless it seems to hold a credential       |
| elsewhere, and generated or edited    | never                                      |

dpkg says what a package made. Without it, `_LISTED` is all that there is.
"""

from __future__ import annotations

import fnmatch
import hashlib
import marshal
import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from pinfold.host import staging
from pinfold.host.state import write_whole
from pinfold.rootfs import host_config, host_root
from pinfold.rootfs.host_config import OWN_FILES, OWN_FOLDER, HostConfig
from pinfold.rootfs.mount import follow_links
from pinfold.spec.errors import HostError

_DPKG_STATUS = "/var/lib/dpkg/status"
_LARGEST_FILE = 16 << 20


def _patterns(text: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, text.split())))


# What programs need from /etc even when it is generated or edited, and is not meant for logins.
# `static` is where NixOS keeps all of it.
_LISTED = _patterns("""
    alternatives ld.so.cache ld.so.conf ld.so.conf.d ld-musl-*.path static
    localtime timezone *-release debian_version locale.alias
    protocols services rpc netconfig gai.conf mime.types mailcap magic shells inputrc terminfo
    ssl/openssl.cnf ssl/cert.pem ssl/ca-bundle.pem ssl/certs ca-certificates/extracted
    pki/ca-trust pki/java pki/tls/cert.pem pki/tls/certs pki/tls/openssl.cnf crypto-policies
    fonts papersize paperspecs ghostscript ImageMagick* matplotlibrc libreoffice
    manpath.config man_db.conf man.conf groff texmf texlive xml sgml
    java java-* java[0-9]* maven/m2.conf maven/logging R php* mono dotnet ocamlfind.conf
    chromium.d chromium/chromium.conf OpenCL glvnd vulkan
""")
# Left out even as a package made it: the settings of services, of logging in and of the network,
# and the start-up files of shells, which would replace a sandbox's PATH and prompt.
_NEVER = _patterns("""
    *shadow* sudo* pam.* security ssl/private ssh/ssh_host_* ssh/sshd_config* apt/auth.conf*
    apparmor* cron* init.d rc?.d systemd logrotate.* logcheck default network* NetworkManager
    netplan environment* profile profile.d *bashrc zsh zshenv zshrc zprofile skel
""")
_SECRET_NAME = re.compile(
    r"passw|secret|token|credential|private|keystore|\.(key|p12|pfx|jks|keytab)(\.|$)", re.I
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY.*?(-----END [A-Z ]*-----|\Z)", re.S)
_SECRET_VALUE = re.compile(
    rb"""(?ix)
    ( :// ) [^\s/@"'<>]+ (?=@)                          # A URL's login.
  | ( (?: pass(?:word|wd|phrase)? | secret | token | credentials? | _auth | [_.](?:pat|pwd?)
        | (?:api|access|secret|private|license|master) [_.-]? key )
      (?: ["']? \]? [ \t]* (?:=>?|:|<-) [ \t]*          # NAME = VALUE, in most languages.
        | > | " [ \t]+ value= ) )                       # XML.
    (?! \$[a-z_{(] )                                    # A variable's name is no secret.
    (?: "[^"\n]+" | '[^'\n]+' | [^\s"'<=] [^\n<]* )
    """
)
# A line that matches has one of these. To look for them first is ten times as fast.
_HINT = re.compile(rb"@|pass|secret|token|credential|_auth|[_.]p[aw]|key")
_COMMENT = re.compile(rb"^[ \t]*[#;].*", re.M)

# Generated when packages are installed, from what is in /usr.
_DATA = """
    /var/cache/fontconfig /var/cache/man /var/lib/texmf /var/lib/ghostscript /var/lib/libreoffice
    /var/lib/aspell /var/lib/ispell /var/lib/mecab /var/lib/gems /var/lib/ghc
    /var/lib/ca-certificates
"""
_PROGRAM_FOLDERS = ("/usr/bin", "/usr/local/bin")

Entries = dict[str, tuple[int, bytes] | str]  # By path in /etc: mode and content, or a link's text.

_OURS: Entries = {
    "nsswitch.conf": (
        0o644,
        b"passwd: files\ngroup: files\nhosts: files dns\nservices: files\nprotocols: files\n",
    ),
    "hostname": (0o644, f"{host_root.HOSTNAME}\n".encode()),
    "machine-id": (0o644, b"70696e666f6c64000000000000000001\n"),  # D-Bus insists on having one.
    "mtab": "/proc/self/mounts",
    **{name: f"{OWN_FOLDER}/{name}" for name in OWN_FILES},
}


def without_credentials(content: bytes) -> bytes:
    def blank(found: re.Match[bytes]) -> bytes:
        start = found[1] or found[2]
        quote = found[0][len(start) :][:1]
        return start + (quote * 2 if quote in b"\"'" else b"")

    content = _PRIVATE_KEY.sub(b"", content)
    if b"\0" in content:
        return content
    lines = content.splitlines(keepends=True)
    return b"".join(_SECRET_VALUE.sub(blank, s) if _HINT.search(s.lower()) else s for s in lines)


class _Survey:
    """One look at the host. Each source's status is taken before it is read."""

    def __init__(self) -> None:
        self.epoch = host_config.epoch()
        self.sources: dict[str, object] = {}
        self.entries: Entries = {}
        self._watch(__file__, _DPKG_STATUS, *_PROGRAM_FOLDERS)
        text = host_root.text_of(_DPKG_STATUS)
        self._packaged = dict(re.findall(r"^ /etc/(.+?) ([0-9a-f]{32})\b", text, re.M))
        self._folder("", listed=False)
        self.entries = {
            path: entry
            for path, entry in self.entries.items()
            if path.partition("/")[0] not in _OURS
        } | _OURS

    def _watch(self, *paths: str) -> None:
        self.sources |= {p: host_config.status(p) for p in paths if p not in self.sources}

    def _folder(self, folder: str, listed: bool) -> None:
        for name in sorted(os.listdir(f"/etc/{folder}")):
            path = folder + name
            if not _NEVER.match(path):
                with suppress(OSError):  # It has just gone, or a security module keeps it from us.
                    self._entry(path, listed)

    def _entry(self, path: str, in_listed: bool) -> None:
        whole = f"/etc/{path}"
        listed = in_listed or bool(_LISTED.match(path))
        mode = os.lstat(whole).st_mode
        if listed and not (in_listed and stat.S_ISLNK(mode)):  # That changes with its folder.
            self._watch(whole)
        if stat.S_ISDIR(mode) and mode & 0o005 == 0o005:
            self._folder(f"{path}/", listed)
        elif stat.S_ISREG(mode) and (listed or path in self._packaged):
            self._file(path, whole, listed)
        elif stat.S_ISLNK(mode):
            if not in_listed and host_root.is_system(real := os.path.realpath(whole)):
                self.entries[path] = real  # The time zone's name is read from such a link.
            elif listed:
                target = os.readlink(whole)
                # The copy is not always mounted at the same depth.
                beside = os.path.normpath(os.path.join(os.path.dirname(whole), target))
                self.entries[path] = beside if ".." in target else target

    def _file(self, path: str, whole: str, listed: bool) -> None:
        with open(os.open(whole, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
            info = os.fstat(file.fileno())
            private = not info.st_mode & 0o004 or _SECRET_NAME.search(path)
            if private or info.st_size > _LARGEST_FILE:
                return
            content = file.read()
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != self._packaged.get(path):
            if not listed:
                return
            content = without_credentials(content)
        elif not listed:  # A company's own package may ship a key. Comments hold only examples.
            settings = _COMMENT.sub(b"", content)
            if without_credentials(settings) != settings:
                return
        self.entries[path] = (0o755 if info.st_mode & 0o001 else 0o644, content)

    def data(self) -> list[str]:
        self._watch(*_DATA.split())
        return [path for path in _DATA.split() if _is_public(path) and os.listdir(path)]

    def installations(self) -> list[str]:
        """Such as /opt/google, which /usr/bin/google-chrome leads to."""
        found = set()
        for folder in filter(os.path.isdir, _PROGRAM_FOLDERS):
            with os.scandir(folder) as entries:
                links = [entry.path for entry in entries if entry.is_symlink()]
            for real, _ in map(follow_links, links):
                if real.startswith("/opt/") and os.path.isfile(real):
                    found.add("/".join(real.split("/")[:3]))
        self._watch(*sorted(found))
        return sorted(filter(_is_public, found))


def _is_public(folder: str) -> bool:
    """Whether anyone may list it, and no link leads to it."""
    try:
        mode = os.stat(folder).st_mode
    except OSError:
        return False
    return stat.S_ISDIR(mode) and mode & 0o005 == 0o005 and os.path.realpath(folder) == folder


def refresh(index: str) -> HostConfig:
    """Look at the host again, copy what has changed, and record the result in `index`."""
    parent = Path(index).parent
    try:
        survey = _Survey()
        digest = hashlib.blake2s(repr((survey.epoch[0], survey.entries)).encode(), digest_size=8)
        folder = parent / digest.hexdigest()
        if not folder.is_dir():
            with staging.new_folder(folder) as staged:
                _write(staged, survey.entries)
        data, installations = survey.data(), survey.installations()
        stamp = [survey.epoch, *survey.sources.values()]
        config = HostConfig(str(folder), data, installations, list(survey.sources), stamp)
        write_whole(index, marshal.dumps(tuple(config)))
    except OSError as error:
        raise HostError(f"cannot copy /etc to {parent}: {error}", "state_unusable") from None
    return config


def _write(staged: Path, entries: Entries) -> None:
    for folder in sorted({staged / above for path in entries for above in Path(path).parents}):
        folder.mkdir()
        folder.chmod(0o755)  # The umask may be 077.
    for path, entry in entries.items():
        if isinstance(entry, str):
            (staged / path).symlink_to(entry)
        else:
            (staged / path).write_bytes(entry[1])
            (staged / path).chmod(entry[0])
