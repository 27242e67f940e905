"""Verifies that a running Triton serves the expected versions, and that they answer correctly."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from tritonclient.grpc import InferInput
from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup
from tritonclient.utils import InferenceServerException

from lungserve import Card, Client, LungserveError
from lungserve.engines.base import ModelNotFoundError
from lungserve.engines.triton.connection import open_connection
from lungserve.engines.triton.credentials import Credentials
from lungserve.imaging.decoding import decode
from lungserve.model_card import PARAMETER_PREFIX, ROUTER
from lungserve.repository import known_answers
from lungserve.repository.known_answers import TOLERANCE, KnownAnswers
from lungserve.repository.model_repository import ModelRepository
from lungserve.repository.triton_config import Device, list_queue_policies

_CONNECT_TIMEOUT_S, _RPC_TIMEOUT_S = 5, 60
_RUNTIMES = {"gpu": "tensorrt on GPU", "cpu": "onnxruntime on CPU"}


@dataclass(frozen=True, slots=True)
class CheckResult:
    passed: bool
    subject: str
    detail: str

    def __str__(self) -> str:
        return f"{'ok' if self.passed else 'FAILED':<7}{self.subject}: {self.detail}"


def check_server(
    url: str,
    repository: ModelRepository,
    *,
    device: Device | None,
    expected_versions: Mapping[str, int],
    check_example: bool,
    use_credentials: bool,
) -> Iterator[CheckResult]:
    """Check every loaded version, and optionally the example radiograph.

    Args:
        repository: Supplies the known answers of a version that is served without them.
        device: The required device, or None for any.
        use_credentials: Whether to send the credentials in the environment.

    Raises:
        ServerError: The server is not ready, or refuses the credentials.
        ValueError: The address or the credentials are malformed.
    """
    source = None if use_credentials else ""
    credentials = Credentials.load(source, source, source, source)
    options = {"headers": credentials.headers, "client_timeout": _RPC_TIMEOUT_S}
    with ExitStack() as stack:
        client = stack.enter_context(Client(url, token=source, ca=source, cert=source, key=source))
        client.wait_until_ready(_CONNECT_TIMEOUT_S)
        triton = stack.enter_context(open_connection(url, credentials))
        try:
            server_version = triton.get_server_metadata(**options).version
            statistics = triton.get_inference_statistics(**options).model_stats
            loaded = sorted((model.name, int(model.version)) for model in statistics)
            summary = f"Triton {server_version}, {len(loaded)} model versions"
            yield CheckResult(bool(loaded), url, summary)
            for name, expected in expected_versions.items():
                if (actual := dict(loaded).get(name, "none")) != expected:
                    yield CheckResult(False, name, f"serves version {actual}, not {expected}")
            for name, version in loaded:
                yield _check_version(triton, options, name, version, device, repository)
        except InferenceServerException as error:
            yield CheckResult(False, url, str(error.message()))
        if check_example:
            yield _check_example(client)


def _check_version(
    triton: Any,
    options: Mapping[str, Any],
    name: str,
    version: int,
    device: Device | None,
    repository: ModelRepository,
) -> CheckResult:
    config = triton.get_model_config(name, str(version), **options).config
    kinds = {ModelInstanceGroup.Kind.Name(group.kind) for group in config.instance_group}
    runtime = f"{config.backend} on {' and '.join(sorted(kinds))}".replace("KIND_", "")
    passed = False
    if device and runtime != _RUNTIMES[device]:
        detail = f"expected {_RUNTIMES[device]}"
    elif policies := list_queue_policies(config):
        detail = (
            f"its config sets {', '.join(policies)}, which stalls Triton's batcher. Regenerate it: "
            "`docker compose run --rm plans` on the stack, `lungserve refresh` elsewhere"
        )
    elif not (answers := _find_known_answers(config, version, repository)):
        detail = "it has no known answers: pass its --model-repository"
    elif set(answers.outputs) != {output.name for output in config.output}:
        detail = "its known answers are for a graph with other outputs"
    else:
        error, output = max(_measure_errors(triton, options, config, version, answers))
        passed = error <= TOLERANCE
        failure = f"{output} is {error:.1%} off its known answers; the limit is {TOLERANCE:.0%}"
        detail = f"known answers within {error:.2%}" if passed else failure
    return CheckResult(passed, f"{name} {version}", f"{runtime}; {detail}")


def _find_known_answers(
    config: Any, version: int, repository: ModelRepository
) -> KnownAnswers | None:
    if text := config.parameters[f"{known_answers.PARAMETER_PREFIX}{version}"].string_value:
        return KnownAnswers.model_validate_json(text)
    if text := config.parameters[f"{PARAMETER_PREFIX}{version}"].string_value:
        checksum = Card.model_validate_json(text).sha256
        for candidate in repository.list_versions(config.name):
            if repository.read_card(config.name, candidate).sha256 == checksum:
                return repository.read_known_answers(config.name, candidate)
    return None


def _measure_errors(
    triton: Any, options: Mapping[str, Any], config: Any, version: int, answers: KnownAnswers
) -> Iterator[tuple[float, str]]:
    """Yield the error and the name of each output, at each batch size that is checked."""
    images, max_size = answers.generate_images(), config.max_batch_size
    # Each batch size has a CUDA graph of its own.
    has_graphs = config.optimization.cuda.graphs
    for size in range(1, max_size + 1) if has_graphs else (1, min(len(images), max_size)):
        rows = [(size + row) % len(images) for row in range(size)]
        tensor = InferInput("image", images[rows].shape, "UINT8").set_data_from_numpy(images[rows])
        response = triton.infer(config.name, [tensor], str(version), **options)
        outputs = {name: response.as_numpy(name) for name in answers.outputs}
        errors = answers.compute_errors(outputs, rows)
        yield from ((error, name) for name, error in errors.items())


def _check_example(client: Client) -> CheckResult:
    """Classify a real radiograph from its DICOM file, and through the router if there is one."""
    from pydicom.data import get_testdata_file

    subject = "example radiograph"
    if not (path := get_testdata_file("RG1_J2KI.dcm", download=False)):
        raise ModuleNotFoundError("No module named 'pydicom-data'", name="pydicom-data")
    try:
        prediction = client.predict(str(path), heatmap=True)
        # The file names its modality, so only its pixels alone exercise the router.
        if _has_router(client):
            modality = client.predict(decode(str(path)).frames[0].pixels).modality
            if modality != prediction.modality:
                return CheckResult(False, subject, f"the router classified it as {modality}")
    except LungserveError as error:
        return CheckResult(False, subject, str(error).replace(str(path), "it"))
    return CheckResult(True, subject, f"{prediction.label}, from xray {prediction.model.version}")


def _has_router(client: Client) -> bool:
    try:
        client.card(ROUTER)
    except ModelNotFoundError:
        return False
    return True
