"""Pools the probabilities of a clip's or a volume's frames."""

import math

import numpy as np

from lungserve.model_card import Card
from lungserve.utils.types import Array


def aggregate_frames(card: Card, probabilities: Array) -> tuple[dict[str, float], list[int]]:
    """Pool `[frames, classes]`. Also return the frame indices, most suspicious first."""
    positive = card.stages[0].positive if card.stages else ()
    suspicion = probabilities[:, [card.classes.index(name) for name in positive]].sum(axis=1)
    ranking = np.argsort(-suspicion, kind="stable")
    mean = probabilities[ranking[: math.ceil(card.pooled_share * len(ranking))]].mean(axis=0)
    return dict(zip(card.classes, mean.tolist(), strict=True)), ranking.tolist()


def aggregate_members(card: Card, probabilities: Array) -> list[dict[str, float]]:
    """Pool `[frames, members, classes]` separately for each member of an ensemble."""
    return [aggregate_frames(card, member)[0] for member in probabilities.swapaxes(0, 1)]
