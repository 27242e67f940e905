"""Formats predictions as a table whose rows are printed as they arrive."""

import textwrap
from collections.abc import Sequence

from rich.cells import cell_len

from lungserve import Failure, Prediction
from lungserve.imaging.decoding import Source, get_source_path

_MAX_PATH_WIDTH = 60


class PredictionTable:
    def __init__(self, inputs: Sequence[Source]) -> None:
        longest = max(
            cell_len(_escape_control_characters(get_source_path(source) or "")) for source in inputs
        )
        self._width = min(_MAX_PATH_WIDTH, max(len("Input"), longest))
        self._heading = self._format_line("Input", "Modality", "Answer", "Probabilities") + "\n"
        self._notes: dict[str, int] = {}

    def format_row(self, result: Prediction | Failure) -> str:
        """Return the result's line, with the heading above the first."""
        heading, self._heading = self._heading, ""
        path = result.path or ""
        if isinstance(result, Failure):
            return heading + self._format_line(path, "-", result.error.kind, str(result.error))
        details = ", ".join(f"{name} {value:.2f}" for name, value in result.probabilities.items())
        if result.most_suspicious:
            top_frames = ", ".join(
                score.path.removeprefix(f"{path}/") if score.path else f"#{score.number}"
                for score in result.most_suspicious[:3]
            )
            details += f" ({result.frames} frames; most suspicious: {top_frames})"
        for warning in result.warnings:
            details += f" [{self._notes.setdefault(warning, len(self._notes) + 1)}]"
        return heading + self._format_line(path, result.modality, result.label, details)

    def format_footer(self) -> str:
        notes = [
            textwrap.fill(
                _escape_control_characters(f"[{number}] {text}"), 100, subsequent_indent="    "
            )
            for text, number in self._notes.items()
        ]
        return "\n".join(["", *notes, "For research only. This is not a diagnosis."])

    def _format_line(self, path: str, modality: str, answer: str, details: str) -> str:
        path = _escape_control_characters(path)
        padding = " " * (self._width - cell_len(path))
        return _escape_control_characters(
            f"{path}{padding}  {modality:<10}  {answer:<14}  {details}"
        )


def _escape_control_characters(text: str) -> str:
    """Escape `text`, so that a file name cannot move the cursor or start a new row."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
