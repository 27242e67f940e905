"""The current tables. A change here needs a new file in `migrations/versions/`."""

from datetime import UTC, datetime

import sqlalchemy as sa


class UtcDateTime(sa.TypeDecorator[datetime]):
    """Stored as UTC with no zone, which means the same in SQLite and in any PostgreSQL session."""

    impl = sa.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


metadata = sa.MetaData()

cases = sa.Table(
    "cases",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("time", UtcDateTime, nullable=False, index=True),
    sa.Column("channel", sa.Text, nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("patient", sa.Text, nullable=False, index=True),
    sa.Column("accession", sa.Text, nullable=False, index=True),
    sa.Column("study_uid", sa.Text, nullable=False),
    sa.Column("modality", sa.Text, nullable=False),
    sa.Column("label", sa.Text, nullable=False),
    sa.Column("probabilities", sa.JSON, nullable=False),
    sa.Column("warnings", sa.JSON, nullable=False),
    sa.Column("model_name", sa.Text, nullable=False),
    sa.Column("model_version", sa.Text, nullable=False),
    sa.Column("frames", sa.Integer, nullable=False),
    sa.Column("digest", sa.String(64), nullable=False),
    sa.Column("lettered", sa.Boolean, nullable=False),
    sa.Column("diagnosis", sa.Text),
    sa.Column("confirmed", UtcDateTime),
)

frames = sa.Table(
    "frames",
    metadata,
    sa.Column("case_id", sa.ForeignKey("cases.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("image", sa.LargeBinary, nullable=False),
    # Only the most suspicious frame has one.
    sa.Column("heatmap", sa.LargeBinary),
)

# The split of each exported patient and case, by pseudonym. Rows outlive their cases.
splits = sa.Table(
    "splits",
    metadata,
    sa.Column("pseudonym", sa.Text, primary_key=True),
    sa.Column("split", sa.Text, nullable=False),
)

settings = sa.Table(
    "settings",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
)
