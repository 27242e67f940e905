"""The requests of a load test, each with the idle server's response."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from lungserve import InputError, Series, find_inputs
from lungserve.imaging.decoding import Source, decode
from lungserve.imaging.limits import sample_indices
from lungserve.imaging.preprocessing import build_input_batch
from lungserve_loadtest.config import LoadTestConfig
from lungserve_loadtest.errors import ConfigError, MeasurementError
from lungserve_loadtest.workload import examples
from lungserve_loadtest.workload.targets import Response, Sender, Target

_MAX_INPUT_COUNT = 100
_EXAMPLE_COUNT = 8
_IDLE_TIMEOUT_S = 60


@dataclass(frozen=True, slots=True)
class Case:
    model: str
    payload: Any
    expected_by_version: dict[str, Response]

    def accepts(self, response: Response) -> bool:
        """A version that is rolled out during the run is compared with its own first response."""
        if response.model != self.model or not all(0 <= p <= 1 for p in response.probabilities):
            return False
        return response.matches(self.expected_by_version.setdefault(response.version, response))


@dataclass(frozen=True, slots=True)
class Workload:
    """Everything that a worker needs, except for the schedule. The weights of `mix` sum to 1."""

    target: Target
    cases: dict[str, list[Case]]
    mix: dict[str, float]
    timeout_s: float
    batch_size: int = 1
    notes: list[str] = field(default_factory=list)

    def format_options(self) -> str:
        """Return the options on which all workers must agree."""
        mix = ",".join(f"{model}={weight:g}" for model, weight in self.mix.items())
        return (
            f"--target {self.target.kind} --mix {mix} --batch {self.batch_size} "
            f"--timeout {self.timeout_s:g}"
        )

    def sample_cases(self, seed: int) -> Iterator[Case]:
        rng, models, weights = random.Random(seed), list(self.mix), list(self.mix.values())
        while True:
            yield rng.choice(self.cases[rng.choices(models, weights)[0]])


def prepare_workload(target: Target, config: LoadTestConfig) -> Workload:
    """Send each input once. Without `config.mix`, the inputs' modalities get equal weights."""
    inputs = find_inputs(config.paths).inputs
    if config.paths and not inputs:
        raise ConfigError("PATH contains no image.")
    sources = [inputs[index] for index in sample_indices(len(inputs), _MAX_INPUT_COUNT)]
    target.validate()
    if target.kind == "tensor":
        cases, rejected_count = _record_tensor_cases(target, sources, config)
    else:
        files = sources or examples.make_radiographs(_EXAMPLE_COUNT)
        cases, rejected_count = _record_file_cases(target, files)
    if not cases:
        raise MeasurementError("no input got a label. `lungserve predict` shows the reasons.")
    if missing := set(config.mix) - set(cases):
        raise MeasurementError(
            f"--mix includes {min(missing)}, but no input has that modality. "
            "Pass such inputs, or use --target tensor."
        )
    notes = []
    if len(inputs) > len(sources):
        notes.append(f"{len(sources)} of the {len(inputs)} inputs were used, evenly spaced.")
    if rejected_count:
        notes.append(f"{rejected_count} of {len(sources)} inputs got no label, and were excluded.")
    weights = dict(config.mix) or dict.fromkeys(cases, 1.0)
    mix = {model: round(weights[model] / sum(weights.values()), 6) for model in sorted(weights)}
    return Workload(target, cases, mix, config.timeout_s, config.batch_size, notes)


def _record_file_cases(
    target: Target, sources: Sequence[Source]
) -> tuple[dict[str, list[Case]], int]:
    """Return the cases by the modality that the server detects, and the rejected inputs' count."""
    cases = defaultdict(list)
    with closing(target.open_sender()) as sender:
        for source in sources:
            # A series has many files, and an HTTP request carries one.
            if not (target.kind == "http" and isinstance(source, Series)):
                with suppress(InputError):
                    case = _record_case(sender, source, "")
                    cases[case.model].append(case)
    return dict(cases), len(sources) - sum(map(len, cases.values()))


def _record_tensor_cases(
    target: Target, sources: Sequence[Source], config: LoadTestConfig
) -> tuple[dict[str, list[Case]], int]:
    file_cases, rejected_count = _record_file_cases(replace(target, kind="client"), sources)
    if sources and not file_cases:
        return {}, rejected_count
    cases = {}
    with target.create_client() as client, closing(target.open_sender()) as sender:
        for model in config.mix or file_cases or [version.name for version in client.cards()]:
            preprocessing = client.card(model).preprocessing
            files = [case.payload for case in file_cases.get(model, ())]
            if not files and model == "xray":
                files = examples.make_radiographs(_EXAMPLE_COUNT)
            decoded = (decode(file).frames for file in files)
            images = (
                build_input_batch(
                    [frames[len(frames) // 2].pixels for frames in decoded], preprocessing
                )
                if files
                else examples.make_tensors(_EXAMPLE_COUNT, preprocessing.size)
            )
            batches = (
                images.take(range(start, start + config.batch_size), axis=0, mode="wrap")
                for start in range(len(images))
            )
            cases[model] = [_record_case(sender, batch, model) for batch in batches]
    return cases, rejected_count


def _record_case(sender: Sender, payload: Any, model: str) -> Case:
    response = sender.send(payload, model, _IDLE_TIMEOUT_S)
    return Case(response.model, payload, {response.version: response})
