"""The asyncio client. Decoding would block the event loop, so whole calls run on threads."""

import asyncio
import copy
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal, Self

from lungserve.client import DEFAULT_MAX_IN_FLIGHT, DEFAULT_TIMEOUT_S, Client
from lungserve.imaging.decoding import Source
from lungserve.inference.thresholds import DEFAULT_OPERATING_POINT, Thresholds
from lungserve.model_card import Card, Modality
from lungserve.results import Failure, ModelVersion, Prediction
from lungserve.utils.types import Array, StrPath


class AsyncClient:
    """`Client` with awaitable methods. Arguments, results and exceptions are the same.

    It runs `max_in_flight` calls at once. Further calls wait for a thread.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        retry_s: float | None = None,
        model_versions: Mapping[str, int | str] | None = None,
        max_in_flight: int = DEFAULT_MAX_IN_FLIGHT,
        token: str | None = None,
        ca: StrPath | None = None,
        cert: StrPath | None = None,
        key: StrPath | None = None,
    ) -> None:
        client = Client(
            url,
            timeout_s=timeout_s,
            retry_s=retry_s,
            model_versions=model_versions,
            max_in_flight=max_in_flight,
            token=token,
            ca=ca,
            cert=cert,
            key=key,
        )
        self._wrap(client, max_in_flight)

    @classmethod
    def embedded(
        cls,
        model_repository: StrPath | None = None,
        *,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        model_versions: Mapping[str, int | str] | None = None,
    ) -> Self:
        """See `Client.embedded`."""
        client = Client.embedded(
            model_repository, timeout_s=timeout_s, model_versions=model_versions
        )
        async_client = cls.__new__(cls)
        async_client._wrap(client, DEFAULT_MAX_IN_FLIGHT)
        return async_client

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        """See `Client.close`. Calls that have not started are cancelled."""
        self._executor.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(self._client.close)

    async def wait_until_ready(self, timeout_s: float | None = None) -> None:
        """See `Client.wait_until_ready`."""
        await self._run_in_thread(self._client.wait_until_ready, timeout_s)

    async def card(self, model: str) -> Card:
        """See `Client.card`."""
        return await self._run_in_thread(self._client.card, model)

    async def cards(self, timeout_s: float | None = None) -> dict[ModelVersion, Card]:
        """See `Client.cards`."""
        return await self._run_in_thread(self._client.cards, timeout_s)

    def pinned(self, model: str, version: int | str) -> Self:
        """See `Client.pinned`."""
        view = copy.copy(self)
        view._client = self._client.pinned(model, version)
        return view

    async def raw_probabilities(self, model: str, frames: Sequence[Array]) -> Array:
        """See `Client.raw_probabilities`."""
        return await self._run_in_thread(self._client.raw_probabilities, model, frames)

    async def predict(
        self,
        source: Source,
        *,
        modality: Modality | Literal["auto"] = "auto",
        operating_point: str = DEFAULT_OPERATING_POINT,
        thresholds: Thresholds | None = None,
        heatmap: bool = False,
        timeout_s: float | None = None,
    ) -> Prediction:
        """See `Client.predict`. If the call is cancelled, its thread still finishes the input."""
        return await self._run_in_thread(
            self._client.predict,
            source,
            modality=modality,
            operating_point=operating_point,
            thresholds=thresholds,
            heatmap=heatmap,
            timeout_s=timeout_s,
        )

    async def predict_many(
        self,
        sources: Iterable[Source] | AsyncIterable[Source],
        *,
        modality: Modality | Literal["auto"] = "auto",
        operating_point: str = DEFAULT_OPERATING_POINT,
        thresholds: Thresholds | None = None,
        heatmap: bool = False,
        timeout_s: float | None = None,
    ) -> AsyncGenerator[Prediction | Failure]:
        """See `Client.predict_many`. `sources` may also be an async iterable."""
        loop = asyncio.get_running_loop()
        results = self._client.predict_many(
            _iterate_blocking(sources, loop) if isinstance(sources, AsyncIterable) else sources,
            modality=modality,
            operating_point=operating_point,
            thresholds=thresholds,
            heatmap=heatmap,
            timeout_s=timeout_s,
        )
        # One thread owns the generator, so closing it waits for a step that is in progress.
        executor = ThreadPoolExecutor(1, thread_name_prefix="lungserve")
        try:
            while result := await loop.run_in_executor(executor, next, results, None):
                yield result
        finally:
            executor.submit(results.close)
            executor.shutdown(wait=False)

    def _wrap(self, client: Client, thread_count: int) -> None:
        self._client = client
        self._executor = ThreadPoolExecutor(thread_count, thread_name_prefix="lungserve")

    async def _run_in_thread[**P, T](
        self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._executor, partial(function, *args, **kwargs))


def _iterate_blocking(
    sources: AsyncIterable[Source], loop: asyncio.AbstractEventLoop
) -> Iterator[Source]:
    iterator = aiter(sources)

    async def get_next() -> list[Source]:
        try:
            return [await anext(iterator)]
        except StopAsyncIteration:
            return []

    while items := asyncio.run_coroutine_threadsafe(get_next(), loop).result():
        yield from items
