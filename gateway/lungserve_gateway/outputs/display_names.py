"""Display names of labels and classes. An unlisted class keeps its own name."""

from collections.abc import Iterable

from lungserve import Prediction

RESEARCH_ONLY = "For research only: not a medical device, and not a diagnosis."
MODALITY_NAMES = {"xray": "Chest X-ray", "ct": "Chest CT", "ultrasound": "Lung ultrasound"}

_CLASS_NAMES = {
    "covid": "COVID-19",
    "non-covid": "not COVID-19",
    "bacterial": "bacterial pneumonia",
    "viral": "viral pneumonia",
}
_LABEL_NAMES = {
    "normal": "Looks normal",
    "non-covid": "Does not look like COVID-19",
    "abnormal": "Looks abnormal, cause undecided",
    "inconclusive": "Too close to call",
}


def format_label(label: str) -> str:
    return _LABEL_NAMES.get(label, f"Looks like {format_classes([label])}")


def format_classes(classes: Iterable[str]) -> str:
    return " or ".join(_CLASS_NAMES.get(name, name) for name in classes)


def format_probability(value: float) -> str:
    """Return a percentage. It never rounds to 0% or 100%, which would claim certainty."""
    return "<1%" if value < 0.005 else ">99%" if value >= 0.995 else f"{value:.0%}"


def is_undecided(prediction: Prediction) -> bool:
    return prediction.label not in prediction.probabilities
