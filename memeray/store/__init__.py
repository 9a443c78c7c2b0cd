"""Immutable artifacts and where they are kept."""

import os


def default_store() -> str:
    return os.environ.get("MEMERAY_STORE") or "~/.memeray"
