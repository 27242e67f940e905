"""Reads the images that the router learns to reject."""

from pathlib import Path

from lungserve.model_card import REJECT_CLASS
from lungserve_training.data.dataset import Example
from lungserve_training.data.manifest import normalize_identifier, normalize_text, read_rows
from lungserve_training.data.splits import FOLD_COUNT
from lungserve_training.errors import TrainingError


def load_negatives(manifest: Path) -> list[Example]:
    """Return the rows of `manifest` as examples of the reject class.

    A row's `label` names its kind, which becomes its site: validation by site then leaves out
    whole kinds. Rows without a `patient` count as one patient for each `source`.
    """
    examples, folds = [], dict[str, int]()
    for location, row in sorted(read_rows(manifest), key=lambda item: item[1]["path"]):
        if not Path(row["path"]).is_file():
            raise TrainingError(f"{location}: {row['path']!r} is not a file.")
        source = normalize_text(row.get("source", ""))
        patient = normalize_identifier(row.get("patient", "")) or source or row["path"]
        fold = folds.setdefault(patient, len(folds) % FOLD_COUNT)
        examples.append(
            Example(
                path=str(Path(row["path"]).resolve()),
                label=REJECT_CLASS,
                patient=f"negative:{patient}",
                source=source,
                split="train" if fold else "val",
                fold=str(fold),
                site=normalize_text(row["label"]),
            )
        )
    if len(folds) < FOLD_COUNT:
        raise TrainingError(
            f"{manifest} has {len(folds)} patients, and --negatives needs at least {FOLD_COUNT}."
        )
    return examples
