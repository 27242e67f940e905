"""The inputs that users can try without a file of their own."""

from pathlib import Path
from typing import NamedTuple

from pydicom.data import get_testdata_file

from lungserve import Series, find_inputs
from lungserve.imaging.decoding import get_source_name

_MAX_EXAMPLE_COUNT = 50


class Example(NamedTuple):
    title: str
    source: Path | Series


def find_examples(directory: Path | None) -> list[Example]:
    """Return the built-in radiograph and the inputs in `directory`, or raise `ValueError`."""
    radiograph = Path(str(get_testdata_file("RG1_J2KI.dcm", download=False)))
    sources = find_inputs([directory]).inputs if directory and directory.is_dir() else ()
    if directory and not 0 < len(sources) <= _MAX_EXAMPLE_COUNT:
        raise ValueError(
            f"--examples must be a directory with 1 to {_MAX_EXAMPLE_COUNT} inputs; "
            f"{directory} has {len(sources)}."
        )
    return [
        Example("Try an example X-ray", radiograph),
        *(Example(get_source_name(source), source) for source in sources),
    ]
