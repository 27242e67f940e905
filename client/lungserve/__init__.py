"""Classify chest X-rays, CT and lung ultrasound on a Triton server, or say why not."""

from lungserve.async_client import AsyncClient
from lungserve.client import Client
from lungserve.errors import (
    DeadlineError,
    InputError,
    LungserveError,
    NotApplicableError,
    OverloadedError,
    ServerError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
    UnreadableError,
)
from lungserve.imaging.discovery import Found, Series, find_inputs
from lungserve.model_card import Card
from lungserve.results import Failure, FrameScore, ModelVersion, Prediction

__all__ = [
    "AsyncClient",
    "Card",
    "Client",
    "DeadlineError",
    "Failure",
    "Found",
    "FrameScore",
    "InputError",
    "LungserveError",
    "ModelVersion",
    "NotApplicableError",
    "OverloadedError",
    "Prediction",
    "Series",
    "ServerError",
    "TooLargeError",
    "UnauthorizedError",
    "UnavailableError",
    "UnreadableError",
    "find_inputs",
]
