"""A server's sandboxes without the server."""

from pinfold.backends.local import hosting
from pinfold.client.sandbox import handle_of, sandbox_over


def hosted(**settings):
    return sandbox_over(hosting.create(**settings))


def keep(box, id, note=b""):
    handle_of(box).keep(id, note)


def recover():
    """Each sandbox with its note, by its id."""
    return {id: (sandbox_over(h), h.note) for id, h in hosting.recover().items()}
