"""Small, deployable detectors of hateful memes, trained on Ray."""

__version__ = "0.1.0"
