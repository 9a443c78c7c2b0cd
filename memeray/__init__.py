"""Small, deployable detectors of hateful memes, trained on Ray."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from memeray.api import Detector, Meme, Prediction, UserError, load

__all__ = ["Detector", "Meme", "Prediction", "UserError", "load"]
__version__ = "0.1.0"

# ONNX Runtime reports to its makers from the moment that it is imported, whether by the command, a worker or a server.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    """On first use, so that the command starts without them."""
    if name not in __all__:
        raise AttributeError(f"module 'memeray' has no attribute {name!r}")
    return getattr(import_module("memeray.api"), name)
