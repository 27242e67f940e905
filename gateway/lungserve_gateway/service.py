"""The entry point of every interface: predicts, updates the metrics and records the case."""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Literal, TypedDict, cast

from lungserve import Client, Failure, LungserveError, Prediction
from lungserve.imaging.decoding import Source
from lungserve.inference.thresholds import Thresholds
from lungserve.model_card import Modality
from lungserve_gateway.history.cases import Channel
from lungserve_gateway.history.recorder import CaseRecorder
from lungserve_gateway.history.store import History
from lungserve_gateway.metrics import Metrics


class PredictOptions(TypedDict, total=False):
    """Keyword arguments for `Client.predict`."""

    modality: Modality | Literal["auto"]
    operating_point: str
    thresholds: Thresholds | None
    heatmap: bool
    timeout_s: float


class PredictionService:
    """Its methods block, so an event loop must call them on a thread."""

    def __init__(
        self, client: Client, interfaces: tuple[str, ...], history: History | None = None
    ) -> None:
        self.client, self.history = client, history
        self.metrics = Metrics(client, interfaces)
        self.recorder = CaseRecorder(history, self.metrics) if history else None

    def predict(
        self, source: Source, options: PredictOptions, interface: str, *, save_case: bool = True
    ) -> Prediction | Failure:
        """Classify one input. With `save_case`, record it if the history is enabled."""
        result = self.predict_unrecorded(source, self._add_history_options(options))
        return self._record_result(source, result, interface, save_case)

    def predict_many(
        self, sources: Sequence[Source], options: PredictOptions, interface: str
    ) -> Generator[Prediction | Failure]:
        """Classify and record `sources` in order: several as bulk calls, one as interactive."""
        if len(sources) == 1:
            yield self.predict(sources[0], options, interface)
            return
        results = self.client.predict_many(sources, **self._add_history_options(options))
        with closing(results):
            for source, result in zip(sources, results, strict=True):
                yield self._record_result(source, result, interface, save_case=True)

    def predict_unrecorded(self, source: Source, options: PredictOptions) -> Prediction | Failure:
        """Classify one input without updating the metrics or the history."""
        try:
            return self.client.predict(source, **options)
        except LungserveError as error:
            return Failure.from_error(source, error)

    def _add_history_options(self, options: PredictOptions) -> PredictOptions:
        return options | PredictOptions(heatmap=True) if self.recorder else options

    def _record_result(
        self, source: Source, result: Prediction | Failure, interface: str, save_case: bool
    ) -> Prediction | Failure:
        self.metrics.record_result(result, interface)
        if save_case and self.recorder and isinstance(result, Prediction):
            return self.recorder.record_prediction(source, result, cast(Channel, interface))
        return result
