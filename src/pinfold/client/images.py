"""Images: building, pulling, pushing, loading, saving, naming and removing them."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, TypeVar

from pinfold.client.blocking import _blocking
from pinfold.concurrency.waiting import offload
from pinfold.spec.checks import StrPath, check_env, check_flag, check_path, check_text
from pinfold.spec.errors import InvalidError
from pinfold.spec.images import BuildRequest, ImageEvent, ImageInfo, check_login
from pinfold.spec.limits import Quantity
from pinfold.spec.network import Policy
from pinfold.spec.sandbox import require_linux
from pinfold.spec.secrets import Vault
from pinfold.spec.settings import BUILD, has_allowlist, having

if TYPE_CHECKING:
    from pinfold.backends.base import ImageBackend

T = TypeVar("T")


def _optional(name: str, value: object) -> str | None:
    return None if value is None else check_text(name, value)


def _mapping(name: str, given: object, check: Callable[[Any], T]) -> dict[str, T]:
    if given is not None and not isinstance(given, Mapping):
        raise InvalidError(f"{name} must be a mapping, not a {type(given).__name__}")
    return {check_text(f"a key of {name}", k): check(v) for k, v in (given or {}).items()}


def _secret(value: object) -> bytes:
    if isinstance(value, bytes):
        return value
    return os.fsencode(check_text("a build secret", value, empty=True))


def _path_or_file(name: str, value: object, method: str) -> Any:
    return value if hasattr(value, method) else check_path(name, value)


def _listener(progress: Callable[[ImageEvent], object] | None) -> Any:
    if progress is not None and not callable(progress):
        raise InvalidError("progress must be a function that takes an ImageEvent")
    return progress


class AsyncImages:
    """This user's images, for asyncio. A server's are `AsyncServer.images`.

    Any number of threads and processes may use them at once. A `ref` is a name by Docker's rules,
    an id, or the first 12 or more digits of one. `progress` is called on another thread.

    Raises:
        HostError: This machine is not Linux.
    """

    def __init__(self) -> None:
        require_linux("an image on this machine")
        from pinfold.build.local import LocalImages

        self._backend: ImageBackend = LocalImages()

    async def build(
        self,
        context: StrPath,
        *,
        tags: str | Iterable[str] = (),
        dockerfile: StrPath | None = None,
        args: Mapping[str, str] | None = None,
        target: str | None = None,
        labels: Mapping[str, str] | None = None,
        cache: bool = True,
        pull: bool = False,
        logins: Mapping[str, tuple[str, str]] | None = None,
        build_secrets: Mapping[str, str | bytes] | None = None,
        ssh: Mapping[str, StrPath] | None = None,
        progress: Callable[[ImageEvent], object] | None = None,
        memory: Quantity | None = None,
        cpus: Quantity | None = None,
        pids: Quantity | None = None,
        disk: Quantity | None = None,
        network: Literal["deny", "allowlist", "open", "host"] | Policy | None = None,
        allow: Iterable[str] = (),
        allow_subdomains: Iterable[str] = (),
        deny: Iterable[str] = (),
        allow_private: bool = False,
        secrets: Sequence[str] | Vault = (),
        audit: StrPath | None = None,
    ) -> ImageInfo:
        """Build a Dockerfile. Of equal builds at one time, in any process, one runs each step.

        Args:
            context: The directory that COPY and ADD read.
            tags: A name for the image, or several.
            dockerfile: Its path. The default is the context's Dockerfile or Containerfile.
            args: Values for its ARGs.
            target: The stage to build. The default is the last.
            labels: Labels to add to the image.
            cache: Whether steps that have run before are reused.
            pull: Whether to ask the registry for base images that are stored already.
            logins: A user's name and password for each registry, such as "ghcr.io".
            build_secrets: Values for `RUN --mount=type=secret`, by id.
            ssh: An SSH agent's socket for `RUN --mount=type=ssh`, by id. The usual id is "default".
            progress: It is told of each step, each line of output and each layer that is pulled.
            memory: The memory limit of each RUN, such as "2Gi".
            cpus: The CPU limit of each RUN.
            pids: The most processes and threads of each RUN.
            disk: The most that each RUN may write.
            network: As for `Sandbox`, but the default is "open", or an allowlist with `allow`.
            allow: Hosts that the build may reach, as `host`, `host:port` or an address range.
            allow_subdomains: Domains whose subdomains it may reach.
            deny: Hosts that it may not reach, whatever else allows them.
            allow_private: Whether wildcards and the open network may lead to private addresses.
            secrets: Entries like "TOKEN@example.com", or a `Vault`, which the build never sees.
            audit: A file to which each network verdict is appended.

        Returns:
            The image.

        Raises:
            InvalidError: An argument is wrong.
            ImageError: The Dockerfile is wrong, a base image cannot be had, or a step failed.
        """
        given = locals()
        sandbox = {r.name: given[r.name] for r in having(BUILD) if given[r.name] != r.default}
        if not has_allowlist(sandbox):
            sandbox.setdefault("network", "open")
        request = BuildRequest(
            context=check_path("context", context),
            names=tuple(
                check_text("a tag", t) for t in ([tags] if isinstance(tags, str) else tags)
            ),
            file=None if dockerfile is None else check_path("dockerfile", dockerfile),
            arguments=check_env(args),
            target=_optional("target", target),
            labels=_mapping("labels", labels, lambda text: check_text("a label", text, empty=True)),
            cache=check_flag("cache", cache),
            pull=check_flag("pull", pull),
            logins=_mapping("logins", logins, check_login),
            secrets=_mapping("build_secrets", build_secrets, _secret),
            ssh=_mapping("ssh", ssh, lambda path: check_path("an SSH agent's socket", path)),
            sandbox=sandbox,
        )
        told = _listener(progress)
        return await offload(lambda: self._backend.build(request, told), interrupted="stop")

    async def pull(
        self,
        name: str,
        *,
        platform: str | None = None,
        login: tuple[str, str] | None = None,
        progress: Callable[[ImageEvent], object] | None = None,
    ) -> ImageInfo:
        """Ask a registry what a name is now, and fetch what is missing of it.

        Args:
            name: Such as "python:3.12-slim".
            platform: Such as "linux/arm64". The default is the machine's own.
            login: A user's name and password. The default comes from Docker's config.json, and
                `("", "")` is no login at all.
            progress: It is told of each layer.

        Returns:
            The image.

        Raises:
            ImageError: The registry lacks it, refuses or cannot be reached.
        """
        asked = check_text("name", name), _optional("platform", platform)
        more = None if login is None else check_login(login), _listener(progress)
        return await offload(lambda: self._backend.pull(*asked, *more), interrupted="stop")

    async def push(
        self,
        name: str,
        *,
        login: tuple[str, str] | None = None,
        progress: Callable[[ImageEvent], object] | None = None,
    ) -> str:
        """Send an image to the registry in its name, less the layers that are there already.

        Args:
            name: A name that the image has, such as "ghcr.io/team/app:1". `tag` gives it one.
            login: As for `pull`.
            progress: It is told of each layer.

        Returns:
            The digest of its manifest in the registry.

        Raises:
            ImageError: There is no such image, or the registry refuses or cannot be reached.
        """
        asked = check_text("name", name)
        more = None if login is None else check_login(login), _listener(progress)
        return await offload(lambda: self._backend.push(asked, *more), interrupted="stop")

    async def load(
        self,
        source: StrPath | BinaryIO,
        name: str | None = None,
        *,
        select: str | None = None,
        platform: str | None = None,
        progress: Callable[[ImageEvent], object] | None = None,
    ) -> builtins.list[ImageInfo]:
        """Import the output of `docker save`, an OCI layout or a root filesystem.

        Args:
            source: A directory, or a tar that may be compressed, by its path or as an open file.
            name: What to call the one image that is taken. Without it, every image is taken under
                the names that it has there.
            select: The name there of the image to take, if there are several.
            platform: As for `pull`.
            progress: It is told of each layer.

        Returns:
            The images.

        Raises:
            ImageError: It is no image, or it is not clear which one is meant.
        """
        given = _path_or_file("source", source, "read")
        asked = _optional("name", name), _optional("select", select)
        more = _optional("platform", platform), _listener(progress)
        return await offload(lambda: self._backend.load(given, *asked, *more), interrupted="stop")

    async def save(self, ref: str, target: StrPath | BinaryIO) -> None:
        """Export an image as a tar, which is an OCI layout that `docker load` also reads.

        Args:
            ref: The image.
            target: A path or an open file.

        Raises:
            ImageError: There is no such image, or the tar cannot be written.
        """
        asked = check_text("ref", ref), _path_or_file("target", target, "write")
        await offload(lambda: self._backend.save(*asked), interrupted="stop")

    async def tag(self, ref: str, name: str) -> None:
        """Give an image one more name. Any other image loses that name.

        Args:
            ref: The image.
            name: Such as "app:2".

        Raises:
            InvalidError: The name is malformed.
            ImageError: There is no such image.
        """
        asked = check_text("ref", ref), check_text("name", name)
        await offload(lambda: self._backend.tag(*asked))

    async def get(self, ref: str) -> ImageInfo:
        """Look a stored image up. Nothing is pulled.

        Args:
            ref: The image.

        Returns:
            The image.

        Raises:
            ImageError: There is no such image. The code is "image_not_found".
        """
        asked = check_text("ref", ref)
        return await offload(lambda: self._backend.get(asked))

    async def list(self) -> builtins.list[ImageInfo]:
        """List the stored images, less the unnamed ones of the build cache.

        Returns:
            The images, newest first.

        Raises:
            ImageError: The store cannot be read.
        """
        return await offload(self._backend.list)

    async def remove(self, ref: str, *, force: bool = False) -> builtins.list[str]:
        """Remove a name, or all of an id's names, and then the image if nothing else keeps it.

        Args:
            ref: The image.
            force: Whether to remove the last name of an image in use, whose files then stay.

        Returns:
            The names that were removed, and then the id if the image went too.

        Raises:
            ImageError: There is no such image, or it is in use.
        """
        asked = check_text("ref", ref), check_flag("force", force)
        return await offload(lambda: self._backend.remove(*asked))


class Images:
    __doc__ = "This user's images. A server's are `Server.images`.\n"
    __doc__ += (AsyncImages.__doc__ or "").partition("\n")[2]

    def __init__(self) -> None:
        self._twin = AsyncImages()

    build = _blocking(AsyncImages.build)
    pull = _blocking(AsyncImages.pull)
    push = _blocking(AsyncImages.push)
    load = _blocking(AsyncImages.load)
    save = _blocking(AsyncImages.save)
    tag = _blocking(AsyncImages.tag)
    get = _blocking(AsyncImages.get)
    list = _blocking(AsyncImages.list)
    remove = _blocking(AsyncImages.remove)


def images_over(backend: ImageBackend) -> AsyncImages:
    images = AsyncImages.__new__(AsyncImages)
    images._backend = backend
    return images


def wrap_images(twin: AsyncImages) -> Images:
    images = Images.__new__(Images)
    images._twin = twin
    return images
