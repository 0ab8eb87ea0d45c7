"""What the tools are told of a sandbox, whether it runs here or on a server."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Terms:
    """What the user chose. `notes` tells the model the parts that it could not guess."""

    timeout: float | None
    online: bool
    gateway: bool
    snapshots: bool = True
    shares_folder: bool = False
    earlier_verdicts: int = 0  # The gateway's, from before this session.
    notes: list[str] = field(default_factory=list)
