"""Linux sandboxes for code that nobody has vetted.

The names in `__all__` are the library. Every module beneath this one is private.
"""

from __future__ import annotations

# Each name is imported on first use, since execd's host, the keeper and the command line all start
# here and each needs only a little. Editors and type checkers read __init__.pyi.

__version__ = "0.2.0"

_MODULES = {
    "client.server": "AsyncRemoteSandbox AsyncServer RemoteSandbox Server connect",
    "backends.remote.handle": "RemoteSnapshot",
    "client.blocking": "Files Process Review Sandbox Watch",
    "client.sandbox": "AsyncSandbox",
    "client.files": "AsyncFiles AsyncWatch",
    "client.images": "AsyncImages Images",
    "client.network": "AsyncNetwork Network",
    "client.notebook.values": "CellError CellText CodeContext Display Execution",
    "client.pool": "AsyncPool Pool",
    "client.processes": "AsyncProcess",
    "backends.local.review": "AsyncReview",
    "backends.local.snapshots": "Snapshot",
    "spec.values": "Change FileInfo Listing Output ProcessInfo Result SandboxInfo Usage",
    "spec.errors": """FileError HostError ImageError InvalidError PatchError PinfoldError
        PinfoldWarning StateError""",
    "spec.images": "ImageEvent ImageInfo",
    "spec.joins": "Member",
    "spec.network": "NetworkEvent NetworkLog Policy Rule",
    "spec.secrets": "Auth Binding Credential Substitution Vault",
}
__all__ = sorted(" ".join(_MODULES.values()).split())  # noqa: PLE0605


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names.split():
            from importlib import import_module

            globals()[name] = found = getattr(import_module(f"pinfold.{module}"), name)
            return found
    raise AttributeError(f"module 'pinfold' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
