"""`pinfold image`: the commands of the image store."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from pinfold.cli.flags import PATH, file_option, given, json_flag, run_option
from pinfold.cli.listing import show_json, show_table, size, when
from pinfold.cli.progress import build_progress, pull_progress, working
from pinfold.spec.errors import InvalidError, PinfoldError, printable
from pinfold.spec.settings import BUILD, has_allowlist, having

if TYPE_CHECKING:
    from pinfold.images.store import ImageStore
    from pinfold.images.sweep import ListedImage, Removed

_platform = click.option(
    "--platform", metavar="linux/ARCH[/VARIANT]", help="Take this platform, not this machine's."
)


def _store() -> ImageStore:
    from pinfold.backends.local.origin import image_store
    from pinfold.host.state import state_dir

    return image_store(state_dir())


@click.group()
def image() -> None:
    """Pull, build, import, export and remove OCI images.

    \b
    Example:
      pinfold image pull python:3.12-slim
      pinfold image ls
    """


@image.command()
@click.argument("first", metavar="REF")
@click.argument("more", nargs=-1)
@_platform
def pull(first: str, more: Sequence[str], platform: str | None) -> None:
    """Fetch images from their registries, and print their ids.

    Logins come from Docker's config.json and its credential helpers.

    \b
    Example:
      pinfold image pull python:3.12-slim
    """
    from pinfold.images import reference

    for name in (names := (first, *more)):
        reference.parse(name)
    for name in names:
        with pull_progress(name) as progress:
            pulled = _store().pull(name, progress, platform=platform)
        click.echo(pulled.id)


@image.command()
@click.argument("ref")
@click.argument("name")
def tag(ref: str, name: str) -> None:
    """Give the image REF one more name.

    \b
    Example:
      pinfold image tag app:dev registry.example.com/app:1
    """
    _store().tag(ref, name)


@image.command()
@click.argument("name")
def push(name: str) -> None:
    """Send an image to the registry in its name, and print its digest.

    \b
    Example:
      pinfold image push registry.example.com/app:1
    """
    from pinfold.build.local import LocalImages

    with working(f"Pushing {printable(name)}"):
        digest = LocalImages().push(name, None, None)
    click.echo(digest)


@image.command("import")
@click.argument("path", type=PATH)
@click.argument("name")
@click.option("--select", metavar="NAME", help="Which image to take, if PATH holds several.")
@_platform
def import_(path: str, name: str, select: str | None, platform: str | None) -> None:
    """Store PATH as the image NAME, and print its id.

    PATH is a root filesystem, an OCI layout or the output of `docker save`: a directory, a tar
    (compressed or not), or - for standard input.

    \b
    Example:
      pinfold image import rootfs.tar.gz base:1
      docker save app:dev | pinfold image import - app:dev
    """
    if path == "-" and sys.stdin.isatty():
        raise InvalidError("standard input is a terminal; pipe a tar in, or name a file")
    source = sys.stdin.buffer if path == "-" else path
    with pull_progress(name) as progress:
        imported = _store().import_image(source, name, progress, platform=platform, select=select)
    click.echo(imported.id)


@image.command()
@click.argument("context", metavar="DIR", type=PATH)
@click.option("--tag", "-t", "names", metavar="NAME", multiple=True, help="Name the image.")
@file_option("--file", "-f", help="Default: DIR/Dockerfile. - is standard input.")
@click.option(
    "--build-arg",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="Set an ARG, or pass on your environment variable.",
)
@click.option("--target", metavar="STAGE", help="Build this stage, not the last.")
@click.option(
    "--build-secret",
    metavar="id=ID[,src=FILE|,env=VAR]",
    multiple=True,
    help="Offer a secret to RUN --mount=type=secret.",
)
@click.option(
    "--ssh", metavar="ID[=SOCKET]", multiple=True, help="Offer an agent to RUN --mount=type=ssh."
)
@click.option("--no-cache", is_flag=True, help="Run every step again.")
@click.option(
    "--verbose/--quiet",
    "-v/-q",
    default=None,
    help="Show steps and output. Default: on a terminal.",
)
def build(
    context: str,
    names: Sequence[str],
    file: str | None,
    build_arg: Sequence[str],
    target: str | None,
    build_secret: Sequence[str],
    ssh: Sequence[str],
    no_cache: bool,
    verbose: bool | None,
    **flags: Any,
) -> None:
    """Build a Dockerfile, and print the image's id.

    Each RUN has a sandbox of its own.

    \b
    Example:
      pinfold image build -t app:dev .
      pinfold image build -t app:test --target test --build-arg VERSION=2 .
    """
    from pinfold.build import builder
    from pinfold.cli import build_options
    from pinfold.cli.settings import as_arguments
    from pinfold.spec.images import BuildRequest

    sandbox = as_arguments(given(flags))
    if not has_allowlist(sandbox):
        sandbox.setdefault("network", "open")
    arguments = {}
    for name, sign, value in (item.partition("=") for item in build_arg):
        if sign or name in os.environ:
            arguments[name] = value if sign else os.environ[name]
    request = BuildRequest(
        context,
        tuple(names),
        "/dev/stdin" if file == "-" else file,
        arguments,
        target,
        cache=not no_cache,
        sandbox=sandbox,
        secrets=dict(map(build_options.secret, build_secret)),
        ssh=dict(map(build_options.agent, ssh)),
    )
    shown = sys.stderr.isatty() if verbose is None else verbose
    with build_progress() as listener:
        click.echo(builder.build(request, listener if shown else None).id)


_HELP = {"network": "Default: open, or allowlist with --allow."}
build.params += (run_option(row.flag, _HELP.get(row.flag)) for row in having(BUILD))


@image.command()
@click.argument("ref")
@click.argument("path", type=PATH)
@click.option("--folder", is_flag=True, help="Write an OCI layout directory instead of a tar.")
def export(ref: str, path: str, folder: bool) -> None:
    """Write an image to PATH, or to standard output for -.

    The tar is an OCI layout, and `docker load` reads it too.

    \b
    Example:
      pinfold image export app:dev app.tar
      pinfold image export app:dev - | docker load
    """
    if path == "-" and sys.stdout.isatty():
        raise InvalidError("standard output is a terminal; pipe it somewhere, or name a file")
    with working("Exporting"):
        _store().export(ref, sys.stdout.buffer if path == "-" else path, folder=folder)


@image.command()
@click.option("--all", "-a", "everything", is_flag=True, help="Include the build cache's images.")
@json_flag
def ls(everything: bool, as_json: bool) -> None:
    """List images, newest first.

    \b
    Example:
      pinfold image ls --json
    """
    rows = [row for row in _store().list() if everything or row.names or not row.cached]
    if as_json:
        show_json([row._asdict() | {"added": when(row.added)} for row in rows])
        return
    table = [(name, *_cells(row)) for row in rows for name in row.names or ["<none>"]]
    show_table(("NAME", "ID", "PLATFORM", "LAYERS", "SIZE", "ADDED", "STATUS"), table)


def _cells(row: ListedImage) -> tuple[str, str, str, str, str, str]:
    marks = {"in use": row.in_use, "held": row.holds, "build cache": row.cached}
    status = ", ".join(word for word, applies in marks.items() if applies)
    platform = printable(row.platform, 40)
    return row.id[7:19], platform, str(row.layers), size(row.size), when(row.added), status


@image.command()
@click.argument("refs", metavar="REF...", nargs=-1, required=True)
@click.option("--force", "-f", is_flag=True, help="Remove the name even if the image is in use.")
def rm(refs: Sequence[str], force: bool) -> None:
    """Remove names, and images that are left with none.

    The files of an image that a sandbox or a snapshot uses always stay.

    \b
    Example:
      pinfold image rm python:3.12-slim 4f1c9a02b7de
    """
    failures = []
    for ref in refs:
        try:
            with working("Removing"):
                removed = _store().remove(ref, force=force)
            _report(removed)
        except PinfoldError as error:
            failures.append(error)
    if failures:
        raise type(failures[0])("; ".join(map(str, failures)), failures[0].code)


@image.command()
@click.option("--all", "-a", "named", is_flag=True, help="Also remove unused images with names.")
@json_flag
def prune(named: bool, as_json: bool) -> None:
    """Remove unnamed images, the build cache and unfinished downloads.

    \b
    Example:
      pinfold image prune --all
    """
    from pinfold.build.mounts import clear_caches

    with working("Removing"):
        clear_caches()
        removed = _store().prune(named=named)
    if as_json:
        show_json({"names": removed.names, "images": removed.images, "freed": removed.freed})
        return
    _report(removed)
    click.echo(f"Freed {size(removed.freed)}")


@image.command()
@click.option(
    "--idle",
    is_flag=True,
    help="Also drop the directories of all images that are not in use. The next start of each "
    "makes them again, which takes about a second for every 20,000 files.",
)
def compact(idle: bool) -> None:
    """Store each file's content once, and drop the downloads.

    Images keep their ids, and can still be exported and pushed. Those in use keep their old files
    until the next time.

    \b
    Example:
      pinfold image compact
    """
    with working("Compacting"):
        before = _store().space().total
        _store().compact(idle)
        after = _store().space().total
    click.echo(f"The images take {size(after)}, and took {size(before)}")


@image.command()
@click.argument("refs", metavar="REF...", nargs=-1, required=True)
@click.option("--to", "root", metavar="DIR", type=PATH, required=True, help="The shared store.")
def publish(refs: Sequence[str], root: str) -> None:
    """Put images in a shared store, and print their ids.

    Anyone who sets PINFOLD_IMAGE_STORES=DIR can then run them, with no pull.

    \b
    Example:
      pinfold image publish python:3.12-slim --to /shared/images
    """
    from pinfold.host.keeper_client import enter

    for ref in refs:
        _store().get(ref)
    for ref in refs:
        with working(f"Publishing {printable(ref)}"):
            published = _store().publish(ref, root, enter)
        click.echo(published.id)


def _report(removed: Removed) -> None:
    for name in removed.names:
        click.echo(f"Untagged {name}")
    for image_id in removed.images:
        click.echo(f"Deleted {image_id}")
    if removed.kept:
        click.echo(f"Its files stay: {removed.kept}")
