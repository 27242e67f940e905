"""The data models of the history: cases, filters and updates."""

from datetime import date, datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from lungserve.model_card import Modality

Channel = Literal["api", "page", "pacs"]
MAX_TEXT_LENGTH = 255


def sanitize_text(text: str) -> str:
    """Replace non-printable characters. PostgreSQL rejects NUL, and both databases surrogates."""
    return "".join(char if char.isprintable() else " " for char in text).strip()[:MAX_TEXT_LENGTH]


Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH), AfterValidator(sanitize_text)]


class Case(BaseModel):
    """One prediction. `patient`, `accession` and `study_uid` are empty where they are unknown."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    id: str
    time: datetime
    channel: Channel
    name: str = Field(description="The file's name")
    patient: str
    accession: str
    study_uid: str
    modality: Modality
    label: str
    probabilities: dict[str, float]
    warnings: list[str]
    model_name: str
    model_version: str
    frames: int
    digest: str = Field(description="SHA-256 of the stored pixels")
    lettered: bool = Field(description="The pixels may show the patient's name")
    diagnosis: str | None = None
    confirmed: datetime | None = Field(default=None, description="When the diagnosis was recorded")


class StoredFrame(BaseModel):
    """PNG files without metadata."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    number: int
    image: bytes
    heatmap: bytes | None = None


class NewCase(BaseModel):
    """A case with its frames. The PACS listener spools it as JSON until it is stored."""

    case: Case
    frames: list[StoredFrame]


class CaseFilter(BaseModel):
    """Which cases to list, newest first."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    modality: Modality | None = None
    label: Text | None = None
    diagnosis: Text | None = None
    confirmed: bool | None = None
    channel: Channel | None = None
    model_version: Text | None = None
    since: date | None = Field(default=None, description="The first day, in UTC")
    until: date | None = Field(default=None, description="The last day, in UTC")
    limit: int = Field(default=50, ge=1, le=500)
    offset: int = Field(default=0, ge=0, lt=2**31)


class CaseSearch(CaseFilter):
    """A filter that may contain a patient ID, and therefore must not be sent in a URL."""

    patient: Text | None = Field(default=None, description="A patient ID or an accession number")


class CaseList(BaseModel):
    total: int
    cases: list[Case]


class CaseUpdate(BaseModel):
    """The fields to change. An omitted field keeps its value."""

    # Swagger UI would otherwise send every field, and so overwrite the patient ID.
    model_config = ConfigDict(
        extra="forbid", json_schema_extra={"examples": [{"diagnosis": "covid"}]}
    )

    diagnosis: Text | None = Field(
        default=None, description="One of the case's classes; null clears it"
    )
    # A factory keeps the default out of the schema, from which generated clients would send it.
    patient: Text = Field(default_factory=str, description="The patient ID")
