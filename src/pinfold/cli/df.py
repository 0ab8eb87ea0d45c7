"""`pinfold df`: what takes the space in the state directory."""

from __future__ import annotations

import click

from pinfold.cli.flags import json_flag
from pinfold.cli.listing import show_json, show_table, size
from pinfold.cli.progress import working

_PARTS = {
    "snapshots": ("layers", "snapshots"),
    "named_sandboxes": ("sandboxes",),
    "running_sandboxes": ("run",),
    "volumes": ("volumes", "docker"),
    "build_cache_mounts": ("build",),
    "other": ("runtime", "keepers", "server", "reviews"),
}


@click.command()
@json_flag
def df(as_json: bool) -> None:
    """Show what takes disk space, and what sharing has saved.

    \b
    Example:
      pinfold df
    """
    from pinfold.backends.local.origin import image_store
    from pinfold.host.keeper_client import owner
    from pinfold.host.state import state_dir
    from pinfold.trees.usage import usage

    with working("Measuring"):
        store = image_store(state := state_dir())
        images, sharing = store.space(), store.sharing()
        parts = {"image_files": images.files, "image_downloads": images.blobs}
        for name, folders in _PARTS.items():
            parts[name] = owner(usage, [f"{state}/{folder}" for folder in folders])
    parts["total"], saved = sum(parts.values()), max(0, images.content - images.files)
    if as_json:
        show_json(parts | {"saved": saved, "sharing": sharing})
        return
    show_table(("WHAT", "SIZE"), [(name.replace("_", " "), size(n)) for name, n in parts.items()])
    click.echo(f"Sharing ({sharing}) has saved {size(saved)}.")
    if images.blobs > 1 << 20:
        click.echo("`pinfold image compact` drops the downloads.")
