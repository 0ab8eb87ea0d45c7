"""Networks between sandboxes."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "networks",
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
        sa.Column("family", sa.String(128), nullable=False, index=True),
    )
    op.create_index("networks_by_age", "networks", ["tenant", "hidden", "created"])
    op.create_index("networks_by_handle", "networks", ["tenant", "handle"])
    op.create_index("networks_by_end", "networks", ["ended", "node"])
