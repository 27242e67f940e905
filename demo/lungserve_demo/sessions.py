"""The results of each upload, held in memory under a random key."""

import asyncio
import secrets
from dataclasses import dataclass, field, replace

from lungserve import Failure, Prediction
from lungserve.inference.thresholds import DEFAULT_OPERATING_POINT

SESSION_TTL_S = 30 * 60
# Of one session. A frame's images take about 200 kB, and a small clip decodes to 32 frames.
MAX_RETAINED_FRAMES = 1_000
_MAX_TOTAL_FRAMES, _MAX_SESSION_COUNT = 4 * MAX_RETAINED_FRAMES, 256


@dataclass(slots=True)
class Session:
    """The results of one upload, and the user's settings for them."""

    key: str = field(default_factory=lambda: secrets.token_urlsafe(24))
    results: list[Prediction | Failure] = field(default_factory=list)
    skipped_files: list[str] = field(default_factory=list)
    retained_frame_count: int = 0
    selected_index: int = 0
    operating_point: str = DEFAULT_OPERATING_POINT
    # By modality, then stage: stages of two models may share a name, but not a scale.
    thresholds: dict[str, dict[str, tuple[float, float]]] = field(default_factory=dict)

    def add_result(self, result: Prediction | Failure) -> None:
        if isinstance(result, Prediction):
            if self.retained_frame_count + result.frames > MAX_RETAINED_FRAMES:
                result = _drop_images(result)
            else:
                self.retained_frame_count += result.frames
        self.results.append(result)

    def get_selected_result(self) -> Prediction | Failure:
        return self._apply_thresholds(self.results[self.selected_index])

    def list_results(self) -> list[Prediction | Failure]:
        return [self._apply_thresholds(result) for result in self.results]

    def _apply_thresholds(self, result: Prediction | Failure) -> Prediction | Failure:
        if isinstance(result, Failure):
            return result
        # Only an ensemble has the operating point `unanimous`.
        is_supported = all(self.operating_point in stage.bands for stage in result.card.stages)
        operating_point = self.operating_point if is_supported else DEFAULT_OPERATING_POINT
        return result.decide_again(operating_point, self.thresholds.get(result.modality))


class SessionStore:
    """Only the event loop modifies it. When it is full, the oldest session is evicted."""

    def __init__(self, ttl_s: float = SESSION_TTL_S) -> None:
        self._ttl_s = ttl_s
        self._sessions: dict[str, Session] = {}

    def get(self, key: str) -> Session | None:
        return self._sessions.get(key)

    def add(self, session: Session) -> None:
        self._sessions[session.key] = session
        asyncio.get_running_loop().call_later(self._ttl_s, self.discard, session.key)
        stored = self._sessions.values()
        while (
            len(stored) > _MAX_SESSION_COUNT
            or sum(other.retained_frame_count for other in stored) > _MAX_TOTAL_FRAMES
        ):
            self.discard(next(iter(self._sessions)))

    def discard(self, key: str) -> None:
        self._sessions.pop(key, None)


def _drop_images(prediction: Prediction) -> Prediction:
    frames = {
        frame.number: replace(frame, image=None, heatmap=None, original=None)
        for frame in prediction.frame_scores
    }
    most_suspicious = tuple(frames[frame.number] for frame in prediction.most_suspicious)
    return replace(prediction, frame_scores=tuple(frames.values()), most_suspicious=most_suspicious)
