"""`lungserve predict`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from lungserve_cli.exit_status import CommandError, ExitStatus, exit_on, require_extra
from lungserve_cli.parameters import EngineOptions, Modality, Seconds

if TYPE_CHECKING:
    from lungserve import Failure, Prediction, Series
    from lungserve_gateway.outputs.dicom_writer import DicomWriter


def run_predict(
    paths: list[Path],
    /,
    *,
    modality: Literal[Modality, "auto"] = "auto",
    operating_point: str = "cautious",
    as_json: Annotated[bool, Parameter(name="--json")] = False,
    timeout: Seconds = 30,
    dicom_out: Path | None = None,
    engine: EngineOptions = EngineOptions(),
) -> ExitStatus:
    """Classify files and directories. Without a server's address, the models run in this process.

    Args:
        paths: Files, and directories to search at any depth.
        modality: Selects the model; auto takes it from the file or the router.
        operating_point: cautious abstains on uncertain cases; screening always decides.
        as_json: Print one JSON object per input.
        timeout: Seconds allowed for each input.
        dicom_out: Also write a DICOM report and heat map of each DICOM input to this directory.
    """
    from lungserve import Prediction, find_inputs
    from lungserve.utils.logging import suppress_patient_data
    from lungserve_cli.engines import open_client
    from lungserve_cli.prediction_table import PredictionTable
    from lungserve_cli.terminal import create_progress_bar

    suppress_patient_data()
    found = find_inputs(paths)
    if count := len(found.strays):
        print(
            f"Skipped {count} {'file' if count == 1 else 'files'} with no image.", file=sys.stderr
        )
    if not found.inputs:
        raise CommandError("found no image to classify.", ExitStatus.FAILED)

    writer = None
    if dicom_out:
        with require_extra("gateway", ExitStatus.USAGE):
            from lungserve_gateway.outputs.dicom_writer import DicomWriter
        with exit_on(OSError, status=ExitStatus.USAGE):
            writer = DicomWriter(dicom_out, operating_point)
    status, table = ExitStatus.OK, None if as_json else PredictionTable(found.inputs)
    with (
        open_client(engine) as client,
        exit_on(ValueError, status=ExitStatus.USAGE),
        create_progress_bar() as progress,
    ):
        results = client.predict_many(
            found.inputs,
            modality=modality,
            operating_point=operating_point,
            timeout_s=timeout,
            heatmap=bool(writer),
        )
        task = progress.add_task("Classifying", total=len(found.inputs))
        for source, result in zip(found.inputs, results, strict=True):
            record = result.to_dict()
            if writer and isinstance(result, Prediction):
                record["dicom"] = _write_dicom(writer, source, result)
                status = max(status, ExitStatus.OK if record["dicom"] else ExitStatus.FAILED)
            print(table.format_row(result) if table else json.dumps(record), flush=True)
            progress.advance(task)
            status = max(status, _get_exit_status(result))
    if table:
        print(table.format_footer())
    return status


def _write_dicom(writer: DicomWriter, source: Path | Series, prediction: Prediction) -> list[str]:
    from lungserve_gateway.outputs.dicom_source import NoStudyError

    try:
        with exit_on(OSError, status=ExitStatus.FAILED):
            return writer.write_result(source, prediction)
    except NoStudyError as error:
        print(f"No DICOM result for {prediction.path!r}. {error}", file=sys.stderr)
        return []


def _get_exit_status(result: Prediction | Failure) -> ExitStatus:
    if not result.error:
        return ExitStatus.OK
    is_outage = result.error.kind in ("unavailable", "unauthorized")
    return ExitStatus.NO_SERVER if is_outage else ExitStatus.FAILED
