"""The demo's memes and its small models, made in the store."""

from typing import Any

from memeray.data.demo import WORDS, write_demo_memes
from memeray.stages.pipeline import Job, Pipeline, once
from memeray.store.artifacts import Spec
from memeray.store.location import Location

DEMO = "demo"
"""As `--data` or as a backbone, this names the demo's own."""


@once
def demo_memes(pipeline: Pipeline) -> Location:
    def build(job: Job) -> dict[str, Any]:
        with job.folder.staged_folder() as folder:
            write_demo_memes(folder)
        return {}

    return pipeline.make(Spec("demo-memes", 1), build).folder


@once
def demo_models(pipeline: Pipeline) -> Location:
    """Holds a folder for each architecture."""

    def build(job: Job) -> dict[str, Any]:
        from transformers.utils import logging

        from memeray.models.demo import write_small_bert, write_small_clip, write_small_vilt

        logging.disable_progress_bar()
        with job.folder.staged_folder() as folder:
            write_small_vilt(folder / "vilt", WORDS)
            write_small_clip(folder / "dual_encoder", WORDS)
            write_small_bert(folder / "text", WORDS)
        return {}

    return pipeline.make(Spec("demo-models", 2), build).folder
