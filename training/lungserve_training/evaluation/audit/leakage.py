"""Audits for data leakage: scored patients or images that the model may have been trained on."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from lungserve import InputError
from lungserve.imaging.decoding import decode
from lungserve.imaging.frames import DecodedInput
from lungserve.imaging.limits import sample_indices
from lungserve.model_card import Card
from lungserve_training.data.dataset import Example
from lungserve_training.data.near_duplicates import (
    ImageDescriptor,
    compute_descriptor,
    find_near_duplicates,
)
from lungserve_training.evaluation.report.schema import Finding, format_count
from lungserve_training.evaluation.selection import (
    UNNAMED_SOURCE,
    Selection,
    count_training_patients,
    get_source_name,
)

type DescribedFrame = tuple[Example, ImageDescriptor]

# Per clip or volume.
_MAX_COMPARED_FRAMES = 8
# Training uses at least this fraction of a dataset that it splits itself.
_MIN_TRAINING_FRACTION = 0.75


@dataclass(frozen=True, slots=True)
class Leaks:
    patients: list[str]
    # Pairs of paths, of which at least one is scored.
    near_duplicates: list[tuple[str, str]]
    # Files of the other splits that could not be decoded.
    unreadable_count: int


def has_partitions(selection: Selection) -> bool:
    return len({_get_partition(example) for example in selection.scored + selection.others}) > 1


def describe_frames(example: Example, decoded: DecodedInput) -> list[DescribedFrame]:
    indices = sample_indices(len(decoded.frames), _MAX_COMPARED_FRAMES)
    return [(example, compute_descriptor(decoded.frames[index].pixels)) for index in indices]


def describe_file(example: Example) -> list[DescribedFrame]:
    try:
        return describe_frames(example, decode(example.path))
    except InputError:
        return []


def find_leaks(selection: Selection, frames: Sequence[DescribedFrame]) -> Leaks:
    partitions = defaultdict(set)
    for example in selection.scored + selection.others:
        partitions[example.patient].add(_get_partition(example))
    patients = {item.patient for item in selection.scored if len(partitions[item.patient]) > 1}

    # Duplicates between two unscored splits do not affect the metrics, so those are merged.
    other_paths = {example.path for example in selection.others}
    examples = [example for example, _ in frames]
    pairs = find_near_duplicates(
        [descriptor for _, descriptor in frames],
        ["others" if item.path in other_paths else _get_partition(item) for item in examples],
    )
    paths = {(examples[first].path, examples[second].path) for first, second in pairs}
    unreadable = other_paths - {example.path for example in examples}
    return Leaks(sorted(patients), sorted(paths), len(unreadable))


def check_training_overlap(card: Card, selection: Selection) -> Iterator[Finding]:
    """A card lists no patient IDs, so this uses the names of the splits and patient counts."""
    report = partial(Finding, check="Scored on training data")
    if splits := sorted({example.split for example in selection.scored} & {"train", "val"}):
        yield report(
            level="distrust",
            text=f"Rows of the {' and '.join(splits)} split were scored. The final model is fitted "
            "on train and val, so if it was trained on this dataset, these are training metrics. "
            "Score the test split, or new patients.",
        )
        return
    total = _count_patients(selection.scored + selection.others)
    unscored, scored = _count_patients(selection.others), _count_patients(selection.scored)
    trained = count_training_patients(card)
    overlapping = sorted(name for name in scored if trained[name] > unscored[name])
    for name in overlapping:
        fact = f"The model was trained on {format_count(trained[name], 'patient')} of source {name}"
        if _MIN_TRAINING_FRACTION * total[name] <= trained[name] <= total[name]:
            yield report(
                level="distrust",
                text=f"{fact}. This dataset has {total[name]}, of which only {unscored[name]} were "
                "not scored. If it is the model's dataset, these are training metrics. Pass the "
                "run directory as --data to score only its test split.",
            )
        else:
            yield report(
                level="caution",
                text=f"{fact}, and this dataset has no separate split for them. Make sure that "
                "none of them was scored.",
            )
    if not overlapping and UNNAMED_SOURCE in scored and not unscored[UNNAMED_SOURCE]:
        yield report(
            level="caution",
            text="The dataset has no source column and no other split, so overlap with the "
            "training patients cannot be detected. Make sure that there is none.",
        )
    elif not overlapping:
        yield report(
            level="fine",
            text="Neither the split nor the card's patient counts suggest overlap with the "
            "training patients. Training images under another source name would not be detected.",
        )


def check_baseline_overlap(card: Card, version: str, selection: Selection) -> Iterator[Finding]:
    if any(finding.level != "fine" for finding in check_training_overlap(card, selection)):
        yield Finding(
            check=f"Version {version}'s training data",
            level="caution",
            text=f"Version {version} may have been trained on these patients, which would bias "
            "the comparison in its favour. Compare on patients that are new to both versions.",
        )


def check_leaks(selection: Selection, leaks: Leaks) -> Iterator[Finding]:
    if not has_partitions(selection):
        yield Finding(
            check="Leakage between splits",
            level="caution",
            text="The dataset has one split, so leakage could not be checked. To check it, list "
            "the training images too, with the split train.",
        )
        return
    advice = "every metric may be inflated. To list them, pass --details."
    text = "No scored patient is in another split."
    if count := len(leaks.patients):
        text = f"Found {format_count(count, 'scored patient')} in another split too, so {advice}"
    yield Finding(check="Patients in two splits", level="distrust" if count else "fine", text=text)

    text = "No scored image has a near-duplicate in another split."
    if count := len(leaks.near_duplicates):
        text = f"Found {format_count(count, 'pair')}. Unless training dropped them, {advice}"
    if leaks.unreadable_count:
        text += (
            f" {format_count(leaks.unreadable_count, 'file')} of other splits could not be read."
        )
    yield Finding(
        check="Near-duplicates in two splits",
        level="distrust" if count else "caution" if leaks.unreadable_count else "fine",
        text=text,
    )


def _get_partition(example: Example) -> str:
    return example.split or example.fold


def _count_patients(examples: Sequence[Example]) -> Counter[str]:
    """Return the number of patients by source."""
    return Counter(name for name, _ in {(get_source_name(e), e.patient) for e in examples})
