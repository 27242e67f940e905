"""The request and response bodies of the API, for validation and OpenAPI."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, Json, StrictFloat

from lungserve import Card, ModelVersion
from lungserve.inference.thresholds import DEFAULT_OPERATING_POINT
from lungserve.model_card import Modality
from lungserve_gateway.http.errors import STATUS_BY_KIND


class PredictionFields(BaseModel):
    # Ignoring a misspelt field would silently apply that field's default.
    model_config = ConfigDict(extra="forbid")

    modality: Literal["auto", Modality] = "auto"
    operating_point: str = Field(
        DEFAULT_OPERATING_POINT,
        description="`cautious` abstains on uncertain cases; `screening` always decides.",
    )
    thresholds: Json[dict[str, StrictFloat | tuple[StrictFloat, StrictFloat]]] = Field(
        "{}",
        validate_default=True,
        description='JSON. By stage, a threshold or an abstention band: `{"ill": [0.2, 0.6]}`.',
    )
    heatmap: bool = Field(False, description="Add the heat map of the most suspicious frame.")


class FrameScore(BaseModel):
    number: int
    path: str | None
    probabilities: dict[str, float]


class HeatMap(BaseModel):
    frame: int = Field(description="The `number` of its frame.")
    classes: list[str] = Field(description="The classes that high values are evidence for.")
    overlay_png: str = Field(description="Base64. The downscaled frame with the map over it.")
    original_png: str = Field(description="Base64. The same frame without the map.")
    values: list[list[float]] = Field(description="The coarse map by rows, from 0 to 1.")
    box: Annotated[list[int], Field(min_length=4, max_length=4)] = Field(
        description="x, y, width and height of the region of those images that `values` spans."
    )


# Documents `Prediction.to_dict()`, which is what is sent. A test keeps the two equal.
class PredictionResponse(BaseModel):
    path: str | None = Field(description="The upload's file name, or the directory of a series.")
    modality: Modality
    label: str = Field(description="A class, or `abnormal` or `inconclusive` on abstention.")
    probabilities: dict[str, float]
    frames: int
    frames_left_out: int = Field(description="Frames that were rejected, and so not classified.")
    is_partial: bool = Field(
        description="A CT volume with gaps or too little lung coverage. It has no negative label."
    )
    model: ModelVersion
    warnings: list[str] = Field(description="Limitations of this result. Show them beside it.")
    error: None
    novelty: float
    series: str | None
    most_suspicious: list[FrameScore]
    frame_scores: list[FrameScore]
    heatmap: HeatMap | None = Field(None, description="Only on request.")
    case: str | None = Field(
        None, description="Only with a history: the case's ID, or null if it was not stored."
    )


class ErrorDetail(BaseModel):
    kind: str = Field(description="A stable name for programs.")
    message: str = Field(description="The cause and the fix, for people.")


class ErrorResponse(BaseModel):
    path: str | None
    label: None
    error: ErrorDetail
    series: str | None


class ServedModel(BaseModel):
    name: str
    version: str
    card: Card


class ModelList(BaseModel):
    models: list[ServedModel]


class Health(BaseModel):
    status: Literal["live", "ready"]


def describe_prediction_body() -> dict[str, Any]:
    """Return the OpenAPI body of `POST /v1/predict`, which FastAPI neither parses nor infers."""
    fields = PredictionFields.model_json_schema()["properties"]
    # Swagger UI and generated clients must send this field as text.
    fields["thresholds"] = {"type": "string"} | {
        key: fields["thresholds"][key] for key in ("default", "description")
    }
    file = {
        "type": "string",
        "format": "binary",
        "description": "An image, DICOM file, clip, volume or ZIP. Repeat it for CT slices.",
    }
    schema = {
        "type": "object",
        "properties": {"file": file, **fields},
        "required": ["file"],
        "additionalProperties": False,
    }
    return {"required": True, "content": {"multipart/form-data": {"schema": schema}}}


def describe_errors(*kinds: str) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI responses of a route that can fail with `kinds`."""
    kinds_by_status: dict[int, list[str]] = {}
    for kind in kinds:
        kinds_by_status.setdefault(STATUS_BY_KIND[kind], []).append(f"`{kind}`")
    return {
        status: {"model": ErrorResponse, "description": " or ".join(names)}
        for status, names in sorted(kinds_by_status.items())
    }
