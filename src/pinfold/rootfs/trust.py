"""What a sandbox with a gateway trusts: what it did before, what the host does, and its own CA.

Environment variables lead most clients to one bundle. For the others, and for a cleared
environment, the CA also goes into the system's and Java's trust stores. In an image those stay
ordinary files, which a package may replace, and `trees.capture` keeps the CA out of snapshots.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping

from pinfold.rootfs.mount import File, Mount, ReadOnly, Symlink, System
from pinfold.rootfs.plan import Trust
from pinfold.rootfs.preview import Found, Preview
from pinfold.spec.errors import printable
from pinfold.trees import truststores
from pinfold.trees.truststores import ALIAS, ANCHOR_FOLDERS, BUNDLES, MAX_STORE

_HASHED = "/etc/ssl/certs"  # Where OpenSSL looks a CA up by the hash of its name.
_KEYSTORES = (
    "/etc/ssl/certs/java/cacerts",
    "/etc/pki/java/cacerts",
    "/var/lib/ca-certificates/java-cacerts",
)
_JAVA_PARENTS = ("/usr/lib/jvm", "/usr/lib64/jvm", "/usr/java", "/opt/java", "/opt", "/usr/local")

_merged = functools.lru_cache(8)(truststores.certificates)
_without_ca = functools.lru_cache(8)(truststores.without_sandbox_ca)


class TrustPlan:
    """`env` is the sandbox's environment. The results are `variables`, `mounts` and `notices`."""

    def __init__(
        self, trust: Trust, preview: Preview, env: Mapping[str, str], cwd: str, image: bool
    ) -> None:
        self._trust, self._preview, self._env, self._image = trust, preview, env, image
        self.variables: dict[str, str] = {}
        self.mounts: list[Mount] = []
        self.notices: list[str] = []
        # On the host's root, the gateway's bundle already says what the host trusts.
        system = self._read(BUNDLES) if image or trust.certificate else {}
        hosts = trust.bundle.removeprefix(trust.certificate)  # So that the merge is remembered.
        bundles = [
            hosts,
            *(self._without_earlier(found.content) for found in system.values() if image),
        ]
        for name in trust.variables:
            if env.get(name) and env[name] != trust.path:
                bundles.append(self._keep(name, os.path.join(cwd, env[name])))
        self._add(trust.path, trust.certificate + _merged(*dict.fromkeys(bundles)))
        if trust.certificate:
            self._extend_system(system)
            self._extend_java()

    def _without_earlier(self, store: bytes) -> bytes:
        """The stores of a named sandbox's image still have the CA of its last run."""
        return _without_ca(store) if self._image else store

    def _add(self, path: str, content: bytes) -> None:
        self.mounts.append(File(os.fsdecode(content), path))

    def _read(self, paths: tuple[str, ...]) -> dict[str, Found]:
        """The stores among `paths` that may be covered, by their real paths."""
        real = dict.fromkeys(map(self._preview.real, paths))
        every = filter(None, (self._preview.read(path, MAX_STORE) for path in real))
        return {
            found.path: found
            for found in every
            if found.is_public
            and (found.mount.dest == "/" or isinstance(found.mount, System | ReadOnly))
        }

    def _keep(self, name: str, path: str) -> bytes:
        """Honour a variable that the user or the image has set. Gives what it trusts."""
        trust, found = self._trust, self._preview.read(path, MAX_STORE)
        if found is None:
            if trust.certificate and os.path.normpath(path) != _HASHED:
                self.notices.append(
                    f"{name} names {printable(path)}, which is not a file that the sandbox starts "
                    f"with. To reach a host with a secret, add {trust.path} to that file."
                )
            return b""
        if found.path in map(self._preview.real, BUNDLES):
            self.variables[name] = trust.path  # It asks for the usual ones.
        elif trust.certificate:
            self.variables[name] = f"{os.path.dirname(trust.path)}/{name}.pem"
            self._add(self.variables[name], _merged(trust.certificate, found.content))
        return found.content

    def _extend_system(self, system: dict[str, Found]) -> None:
        preview, certificate = self._preview, self._trust.certificate
        for path, found in system.items():
            content = self._without_earlier(found.content)
            gap = b"\n" if content[-1:] not in (b"", b"\n") else b""
            self._add(path, content + gap + certificate)
        hashed = f"{preview.real(_HASHED)}/{self._trust.subject_hash}.0"
        if not self._image:
            # On the whole of the host's file system, nothing new can be mounted.
            if any(found.mount.dest == "/etc" for found in system.values()):
                self._add(hashed, certificate)
            return
        # The first is made in any image, which may yet install the package that reads it.
        folders = [
            f for f in ANCHOR_FOLDERS if f == ANCHOR_FOLDERS[0] or preview.names(f) is not None
        ]
        anchors = [f"{folder}/{ALIAS}.crt" for folder in folders if preview.can_make(folder)]
        for anchor in anchors:
            self._add(anchor, certificate)
        if anchors and preview.can_make(_HASHED):
            self.mounts.append(Symlink(anchors[0], hashed))
            if not system and not preview.exists(BUNDLES[0]):
                self._add(BUNDLES[0], certificate)

    def _java_homes(self) -> Iterator[str]:
        preview = self._preview
        yield self._env.get("JAVA_HOME", "")
        for folder in self._env.get("PATH", "").split(":"):
            if folder.startswith("/") and preview.exists(f"{folder}/java"):
                yield os.path.dirname(os.path.dirname(preview.real(f"{folder}/java")))
        for parent in _JAVA_PARENTS:
            yield from (f"{parent}/{name}" for name in (preview.names(parent) or [])[:100])

    def _extend_java(self) -> None:
        homes = [home for home in dict.fromkeys(self._java_homes()) if home.startswith("/")]
        folders = [f"{home}/{lib}/security" for home in homes for lib in ("lib", "jre/lib")]
        folders = [*filter(self._preview.exists, folders)]
        own = (f"{folder}/{name}" for folder in folders for name in ("cacerts", "jssecacerts"))
        for path, found in self._read((*_KEYSTORES, *own)).items():
            try:
                self._add(
                    path,
                    truststores.keystore_with(
                        self._without_earlier(found.content), self._trust.certificate
                    ),
                )
            except ValueError as error:
                self.notices.append(
                    f"Java will not trust a host with a secret, as its store {printable(path)} "
                    f"cannot be extended: {error}. Import {self._trust.path} with keytool."
                )
