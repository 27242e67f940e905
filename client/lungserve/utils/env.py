"""Settings from environment variables."""

import os
from pathlib import Path


def read_secret(variable: str) -> str | None:
    """Return the value of `variable`, or the content of the file named by `<variable>_FILE`.

    Raises:
        ValueError: The file is unreadable, is not one line, or contradicts the variable.
    """
    value, path = os.environ.get(variable, "").strip(), os.environ.get(f"{variable}_FILE")
    if not path:
        return value or None
    try:
        stored = Path(path).expanduser().read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read {variable}_FILE as UTF-8 text: {error}") from error
    if not stored or not stored.isprintable():
        raise ValueError(f"{variable}_FILE ({path}) must hold one line of text.")
    if value and value != stored:
        raise ValueError(f"{variable} and {variable}_FILE differ. Set only one.")
    return stored
