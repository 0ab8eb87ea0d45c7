"""Linux sandboxes for code that nobody has vetted.

The names in `__all__` are the library. Every module beneath this one is private.
"""

from __future__ import annotations

# Each name is imported on first use, since execd's host, the keeper and the command line all start
# here and each needs only a little.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.backends.local.review import AsyncReview
    from pinfold.backends.local.snapshots import Snapshot
    from pinfold.backends.remote.handle import RemoteSnapshot
    from pinfold.client.blocking import Files, Process, Review, Sandbox, Watch
    from pinfold.client.files import AsyncFiles, AsyncWatch
    from pinfold.client.notebook.values import CellError, CellText, CodeContext, Display, Execution
    from pinfold.client.pool import AsyncPool, Pool
    from pinfold.client.processes import AsyncProcess
    from pinfold.client.sandbox import AsyncSandbox
    from pinfold.client.server import (
        AsyncRemoteSandbox,
        AsyncServer,
        RemoteSandbox,
        Server,
        connect,
    )
    from pinfold.spec.errors import (
        FileError,
        HostError,
        ImageError,
        InvalidError,
        PatchError,
        PinfoldError,
        PinfoldWarning,
        StateError,
    )
    from pinfold.spec.network import NetworkEvent, NetworkLog, Policy, Rule
    from pinfold.spec.secrets import Auth, Binding, Credential, Substitution, Vault
    from pinfold.spec.values import (
        Change,
        FileInfo,
        Listing,
        Output,
        ProcessInfo,
        Result,
        SandboxInfo,
        Usage,
    )

__version__ = "0.1.0"

__all__ = [
    "AsyncFiles",
    "AsyncPool",
    "AsyncProcess",
    "AsyncRemoteSandbox",
    "AsyncReview",
    "AsyncSandbox",
    "AsyncServer",
    "AsyncWatch",
    "Auth",
    "Binding",
    "CellError",
    "CellText",
    "Change",
    "CodeContext",
    "Credential",
    "Display",
    "Execution",
    "FileError",
    "FileInfo",
    "Files",
    "HostError",
    "ImageError",
    "InvalidError",
    "Listing",
    "NetworkEvent",
    "NetworkLog",
    "Output",
    "PatchError",
    "PinfoldError",
    "PinfoldWarning",
    "Policy",
    "Pool",
    "Process",
    "ProcessInfo",
    "RemoteSandbox",
    "RemoteSnapshot",
    "Result",
    "Review",
    "Rule",
    "Sandbox",
    "SandboxInfo",
    "Server",
    "Snapshot",
    "StateError",
    "Substitution",
    "Usage",
    "Vault",
    "Watch",
    "connect",
]

_MODULES = {
    "client.server": "AsyncRemoteSandbox AsyncServer RemoteSandbox Server connect",
    "backends.remote.handle": "RemoteSnapshot",
    "client.blocking": "Files Process Review Sandbox Watch",
    "client.sandbox": "AsyncSandbox",
    "client.files": "AsyncFiles AsyncWatch",
    "client.notebook.values": "CellError CellText CodeContext Display Execution",
    "client.pool": "AsyncPool Pool",
    "client.processes": "AsyncProcess",
    "backends.local.review": "AsyncReview",
    "backends.local.snapshots": "Snapshot",
    "spec.values": "Change FileInfo Listing Output ProcessInfo Result SandboxInfo Usage",
    "spec.errors": """FileError HostError ImageError InvalidError PatchError PinfoldError
        PinfoldWarning StateError""",
    "spec.network": "NetworkEvent NetworkLog Policy Rule",
    "spec.secrets": "Auth Binding Credential Substitution Vault",
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names.split():
            from importlib import import_module

            globals()[name] = found = getattr(import_module(f"pinfold.{module}"), name)
            return found
    raise AttributeError(f"module 'pinfold' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
