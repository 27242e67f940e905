"""A session's results as CSV, under its current thresholds."""

from lungserve import Failure, Prediction
from lungserve_demo.descriptions import format_input_name
from lungserve_demo.sessions import Session
from lungserve_gateway.outputs.csv import Cell, encode_csv

_LEADING_COLUMNS = ("file", "modality", "label", "error", "message", "series")


def encode_results_csv(session: Session) -> bytes:
    rows = [_build_row(result) for result in session.list_results()]
    columns = list(dict.fromkeys([*_LEADING_COLUMNS, *(name for row in rows for name in row)]))
    return encode_csv([columns, *([row.get(name) for name in columns] for row in rows)])


def _build_row(result: Prediction | Failure) -> dict[str, Cell]:
    row: dict[str, Cell] = {"file": format_input_name(result), "series": result.series}
    if isinstance(result, Failure):
        return row | {"error": result.error.kind, "message": str(result.error)}
    row |= {
        "modality": result.modality,
        "label": result.label,
        "message": " ".join(result.warnings),
        "model_version": result.model.version,
        "frames": result.frames,
        "is_partial": str(result.is_partial).lower(),
    }
    row |= {f"p_{name}": probability for name, probability in result.probabilities.items()}
    for name, band in result.bands.items():
        row |= {f"{name}_low": band.low, f"{name}_high": band.high}
    return row
