"""The Secondary Capture: the heat map above the finding as text, which any viewer can show."""

import textwrap

import cv2
import numpy as np
from highdicom import sc
from pydicom import Dataset

from lungserve import Prediction
from lungserve.utils.types import Array
from lungserve_gateway.outputs import heatmap
from lungserve_gateway.outputs.dicom_result import (
    DISCLAIMER,
    DicomResult,
    format_frame_numbers,
    to_ascii,
)
from lungserve_gateway.outputs.display_names import format_classes, format_probability

_SERIES_NUMBER = 9902
_WIDTH, _MARGIN = 768, 16
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_LINE_LENGTH_AT_SCALE_1 = 41
_WHITE, _GREY, _AMBER = (255, 255, 255), (200, 200, 200), (255, 200, 80)


def build_capture(result: DicomResult) -> Dataset:
    source, image = result.source, result.source.header
    headline = _render_text(result.headline, 0.9, _WHITE)
    warnings = [_render_text(text, 0.5, _AMBER) for text in (DISCLAIMER, *result.warnings)]
    strips = [headline, *warnings]
    if prediction := result.prediction:
        image = source.references.get(heatmap.get_key_frame(prediction).path or "", image)
        overlay, probabilities, legend = _render_prediction(prediction)
        strips = [overlay, headline, probabilities, *warnings, legend]
    capture = sc.SCImage(
        np.pad(np.vstack(strips), ((0, _MARGIN), (0, 0), (0, 0))),
        "RGB",
        "PATIENT",
        image.StudyInstanceUID,
        # highdicom requires a value. The true one is unknown, so it is emptied below.
        patient_orientation=("L", "F"),
        **result.build_sop_arguments("capture", _SERIES_NUMBER),
    )
    capture.PatientOrientation = []
    if prediction:
        capture.BodyPartExamined = "CHEST"
    else:
        # Required, if only empty, unless the body part is known to be unpaired.
        capture.Laterality = ""
    capture.ImageComments = to_ascii(f"{result.headline}. {DISCLAIMER}")
    capture.SourceImageSequence = [Dataset()]
    capture.SourceImageSequence[0].ReferencedSOPClassUID = image.SOPClassUID
    capture.SourceImageSequence[0].ReferencedSOPInstanceUID = image.SOPInstanceUID
    capture.update(source.patient_and_study)
    return capture


def _render_prediction(prediction: Prediction) -> tuple[Array, Array, Array]:
    """Return the overlay, the probabilities and the legend, each `[height, _WIDTH, 3]`."""
    frame, model = heatmap.get_key_frame(prediction), prediction.model
    views = heatmap.render_views(frame, prediction.card)
    scale = _WIDTH / max(views.overlay.shape)
    overlay = cv2.resize(views.overlay, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
    padding = _WIDTH - overlay.shape[1]
    probabilities = ", ".join(
        f"{format_classes([name])} {format_probability(probability)}"
        for name, probability in prediction.probabilities.items()
    )
    legend = (
        f"Warm colours mark evidence for {format_classes(views.classes)}; they outline no lesion. "
        f"lungserve model {model.name}, version {model.version}."
    )
    if prediction.frames > 1:
        number = format_frame_numbers(prediction, [frame])
        legend = f"The most suspicious of {prediction.frames} frames: {number}. {legend}"
    return (
        np.pad(overlay, ((0, 0), (padding // 2, padding - padding // 2), (0, 0))),
        _render_text(probabilities, 0.6, _WHITE),
        _render_text(legend, 0.5, _GREY),
    )


def _render_text(text: str, scale: float, color: tuple[int, int, int]) -> Array:
    lines = textwrap.wrap(to_ascii(text), int(_LINE_LENGTH_AT_SCALE_1 / scale))
    line_height = round(38 * scale)
    strip = np.zeros((line_height * len(lines) + _MARGIN // 2, _WIDTH, 3), np.uint8)
    for line_number, line in enumerate(lines, 1):
        origin = (_MARGIN, line_number * line_height)
        cv2.putText(strip, line, origin, _FONT, scale, color, round(2 * scale), cv2.LINE_AA)
    return strip
