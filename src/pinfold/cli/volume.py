"""`pinfold volume`: the named volumes in this state directory, a server's included."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from pinfold.cli.flags import json_flag
from pinfold.cli.listing import show_json, show_table, when
from pinfold.cli.progress import working

if TYPE_CHECKING:
    from pinfold.rootfs.volumes import Volumes

_tenant = click.option(
    "--tenant",
    metavar="NAME",
    default="default",
    show_default=True,
    help="The tenant that owns it.",
)


def _volumes() -> Volumes:
    from pinfold.host.state import state_dir
    from pinfold.rootfs.volumes import Volumes

    return Volumes(state_dir())


@click.group()
def volume() -> None:
    """Make, list and remove named volumes.

    `pinfold run -v NAME:TARGET` mounts one, and a server's sandboxes do so as `pvc`.

    \b
    Example:
      pinfold volume create datasets --from ./data
    """


@volume.command()
@click.argument("name")
@click.option(
    "--from",
    "source",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False),
    help="Copy this directory's files in.",
)
@_tenant
def create(name: str, source: str | None, tenant: str) -> None:
    """Make a volume.

    \b
    Example:
      pinfold volume create datasets --from ./data
    """
    with working("Creating"):
        _volumes().create(tenant, name, source)
    click.echo(name)


@volume.command()
@json_flag
def ls(as_json: bool) -> None:
    """List every tenant's volumes.

    \b
    Example:
      pinfold volume ls --json
    """
    found = _volumes().all()
    if as_json:
        show_json([each._asdict() | {"created": when(each.created)} for each in found])
        return
    table = [(each.tenant, when(each.created), str(len(each.users)), each.name) for each in found]
    show_table(("TENANT", "CREATED", "IN USE", "NAME"), table)


@volume.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@_tenant
def rm(names: tuple[str, ...], tenant: str) -> None:
    """Remove volumes and their files, unless they are mounted.

    \b
    Example:
      pinfold volume rm datasets
    """
    for name in names:
        with working("Removing"):
            _volumes().remove(tenant, name)
        click.echo(name)
