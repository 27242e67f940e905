"""The Structured Report: a measurement report (TID 1500) with one group."""

from highdicom import sr
from highdicom.coding_schemes import CodingSchemeIdentificationItem
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from lungserve import Prediction
from lungserve.imaging.dicom.header import MANUFACTURER
from lungserve_gateway.outputs.dicom_result import (
    DISCLAIMER,
    NOT_ANALYSED,
    DicomResult,
    format_frame_numbers,
    to_ascii,
)
from lungserve_gateway.outputs.dicom_source import derive_uid

_SERIES_NUMBER = 9901
_PRIVATE_SCHEME = "99LUNGSERVE"
_FINDINGS = {
    "normal": Code("17621005", "SCT", "Normal"),
    "pneumonia": Code("233604007", "SCT", "Pneumonia"),
    "covid": Code("840539006", "SCT", "COVID-19"),
    "abnormal": Code("263654008", "SCT", "Abnormal"),
    "inconclusive": Code("419984006", "SCT", "Inconclusive"),
}
_PROCEDURES = {"xray": codes.LN.XRUnspecifiedBodyRegion, "ct": codes.LN.CTUnspecifiedBodyRegion}


class _Report(sr.EnhancedSR):
    def copy_patient_and_study_information(self, dataset: Dataset) -> None:
        """Do nothing, as highdicom fails on a source of a retired or private SOP class."""


def build_report(result: DicomResult) -> Dataset:
    prediction = result.prediction
    summary = f"{result.headline}. {DISCLAIMER}"
    if prediction:
        group = _build_finding_group(result, prediction)
        if prediction.frames > 1:
            numbers = format_frame_numbers(prediction, prediction.most_suspicious)
            summary += f" It is based on {prediction.frames} frames. Most suspicious: {numbers}."
    else:
        group = sr.MeasurementsAndQualitativeEvaluations(
            _build_tracking_identifier(result),
            finding_type=_build_private_code("not-analysed", NOT_ANALYSED),
            source_images=[_cite_image(result.source.header)],
        )
    group[0].ContentSequence.extend(
        [
            sr.TextContentItem(codes.DCM.Summary, to_ascii(summary), "CONTAINS"),
            *(sr.TextContentItem(codes.DCM.Comment, text, "CONTAINS") for text in result.warnings),
        ]
    )
    device = sr.DeviceObserverIdentifyingAttributes(derive_uid("device"), name=MANUFACTURER)
    content = sr.MeasurementReport(
        sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device)),
        _PROCEDURES.get(prediction.modality if prediction else "", codes.SCT.ImagingProcedure),
        [group],
    )
    predecessors = [_reference_report(result, earlier) for earlier in result.predecessor_uids]
    report = _Report(
        list(result.source.references.values()),
        content[0],
        is_complete=prediction is not None and not prediction.is_partial,
        is_verified=False,
        previous_versions=predecessors or None,
        coding_schemes=[CodingSchemeIdentificationItem(_PRIVATE_SCHEME, name="lungserve codes")],
        **result.build_sop_arguments("report", _SERIES_NUMBER),
    )
    report.update(result.source.patient_and_study)
    return report


def _build_finding_group(
    result: DicomResult, prediction: Prediction
) -> sr.MeasurementsAndQualitativeEvaluations:
    label, source = prediction.label, result.source
    slices = [source.references[frame.path] for frame in prediction.most_suspicious if frame.path]
    return sr.MeasurementsAndQualitativeEvaluations(
        _build_tracking_identifier(result),
        finding_type=_FINDINGS.get(label) or _build_private_code(label, label),
        algorithm_id=sr.AlgorithmIdentification(
            f"{MANUFACTURER} {prediction.model.name}",
            prediction.model.version,
            [to_ascii(f"operating point {result.operating_point}")],
        ),
        measurements=[
            sr.Measurement(
                _build_private_code(f"p-{name}", f"Probability of {name}"),
                round(probability, 6),
                codes.UCUM.NoUnits,
            )
            for name, probability in prediction.probabilities.items()
        ],
        source_images=[_cite_image(image) for image in slices or [source.header]],
    )


def _build_tracking_identifier(result: DicomResult) -> sr.TrackingIdentifier:
    return sr.TrackingIdentifier(derive_uid("tracking", result.source.series_digest), "Lungs")


def _build_private_code(value: str, meaning: str) -> Code:
    return Code(to_ascii(value), _PRIVATE_SCHEME, to_ascii(meaning)[:64])


def _cite_image(image: Dataset) -> sr.SourceImageForMeasurementGroup:
    return sr.SourceImageForMeasurementGroup(image.SOPClassUID, image.SOPInstanceUID)


def _reference_report(result: DicomResult, sop_instance_uid: str) -> Dataset:
    reference = Dataset()
    reference.StudyInstanceUID = result.source.header.StudyInstanceUID
    reference.SeriesInstanceUID = result.derive_series_uid("report")
    reference.SOPClassUID = uid.EnhancedSRStorage
    reference.SOPInstanceUID = sop_instance_uid
    return reference
