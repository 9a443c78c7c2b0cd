"""The `memeray` command, which `jobs/*.py` call too."""

from memeray.cli.main import main

__all__ = ["main"]
