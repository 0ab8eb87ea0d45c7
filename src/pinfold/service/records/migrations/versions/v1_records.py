"""The first tables."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def _records(name: str, *own: sa.Column[Any]) -> None:
    op.create_table(
        name,
        sa.Column("id", sa.String(128), primary_key=True),
        sa.Column("tenant", sa.String(63), nullable=False),
        sa.Column("node", sa.String(253), nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("created", sa.Double, nullable=False),
        sa.Column("ended", sa.Double),
        sa.Column("hidden", sa.Boolean, nullable=False),
        sa.Column("handle", sa.String(64)),
        sa.Column("labels", sa.Text, nullable=False),
        sa.Column("document", sa.Text, nullable=False),
        *own,
    )
    op.create_index(f"{name}_by_age", name, ["tenant", "hidden", "created"])
    op.create_index(f"{name}_by_handle", name, ["tenant", "handle"])
    op.create_index(f"{name}_by_end", name, ["ended", "node"])


def upgrade() -> None:
    _records(
        "sandboxes",
        sa.Column("pool", sa.String(63)),
        *(sa.Column(name, sa.Double) for name in ("memory", "cpus", "gpus")),
    )
    for name in ("snapshots", "templates", "pools"):
        _records(name)
    op.create_table(
        "facts",
        sa.Column("node", sa.String(253), primary_key=True),
        sa.Column("name", sa.String(1024), primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
    )
    op.create_table(
        "nodes",
        sa.Column("name", sa.String(253), primary_key=True),
        sa.Column("home", sa.String(32), nullable=False),
        sa.Column("seen", sa.Double, nullable=False),
        sa.Column("draining", sa.Boolean, nullable=False),
        sa.Column("report", sa.Text, nullable=False),
    )
    op.create_table(
        "volumes",
        sa.Column("tenant", sa.String(63), primary_key=True),
        sa.Column("name", sa.String(253), primary_key=True),
        sa.Column("node", sa.String(253), nullable=False, index=True),
    )
