"""Type aliases that all packages share."""

import os
from typing import Any

from numpy.typing import NDArray

# The dtype is left open because OpenCV's stubs give every result as "some number type".
type Array = NDArray[Any]
type StrPath = str | os.PathLike[str]
