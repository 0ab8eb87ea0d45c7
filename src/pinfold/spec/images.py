"""What the library's images are asked for, and what they give back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from pinfold.spec.checks import check_text
from pinfold.spec.errors import InvalidError
from pinfold.spec.values import _Value

Login = tuple[str, str]


class ImageInfo(_Value):
    """A stored image.

    Attributes:
        id: The digest of its config, as under Docker.
        names: Its names, each with a tag or a digest.
        platform: Such as "linux/amd64".
        layers: How many layers it has.
        size: The bytes of its layers, as they are downloaded or saved.
        added: When it was stored, in seconds since the epoch.
        config: Its OCI config document. Env, Cmd, Labels and their like are under "config".
    """

    id: str
    names: tuple[str, ...]
    platform: str
    layers: int
    size: int
    added: float
    config: dict[str, Any]


class ImageEvent(_Value):
    """A piece of progress in building, pulling, pushing or loading an image.

    Attributes:
        kind: A "step" of a build begins, is "cached" or has "output"; or a "layer" has moved on.
        text: The step's instruction, a line of its output, or the layer's stage: "waiting",
            "downloading", "unpacking", "uploading" or "done". It has no control characters.
        layer: The layer's digest. It is empty for the other kinds.
        done: The step's number, from 1, or the layer's bytes so far.
        total: The number of steps, or the layer's bytes.
    """

    kind: Literal["step", "cached", "output", "layer"]
    text: str
    layer: str
    done: int
    total: int


Listener = Callable[[ImageEvent], object]


def layer_progress(listener: Listener | None) -> Callable[[str, str, int, int], None] | None:
    """`listener` as the callback that the image store takes."""
    if listener is None:
        return None

    def report(layer: str, stage: str, done: int, total: int) -> None:
        listener(ImageEvent(kind="layer", text=stage, layer=layer, done=done, total=total))

    return report


class BuildRequest(NamedTuple):
    """`sandbox` has settings of `Sandbox`, for each RUN. `logins` are by registry."""

    context: str
    names: tuple[str, ...] = ()
    file: str | None = None
    arguments: Mapping[str, str] = {}
    target: str | None = None
    labels: Mapping[str, str] = {}
    cache: bool = True
    pull: bool = False
    logins: Mapping[str, Login] = {}
    secrets: Mapping[str, bytes] = {}
    ssh: Mapping[str, str] = {}
    sandbox: Mapping[str, Any] = {"network": "open"}


def check_login(value: object) -> Login:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InvalidError("a login is a pair of a user's name and a password")
    user, password = (check_text("a login", each, empty=True) for each in value)
    return user, password
