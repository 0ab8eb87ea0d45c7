"""Tenants' images, their templates' builds, and their sealed secrets."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    for name in ("images", "builds", "secrets"):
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
        )
        op.create_index(f"{name}_by_age", name, ["tenant", "hidden", "created"])
        op.create_index(f"{name}_by_handle", name, ["tenant", "handle"])
        op.create_index(f"{name}_by_end", name, ["ended", "node"])
