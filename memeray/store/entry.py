"""A file, as a listing shows it."""

from typing import NamedTuple


class Entry(NamedTuple):
    name: str
    """Below the folder that was listed, with `/` between its parts."""
    size: int
    modified: float
    version: int | str
    """Changes with the content."""
