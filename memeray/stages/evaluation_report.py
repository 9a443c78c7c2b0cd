"""The evaluation's page, apart from its scores so that another slice or rate scores nothing again."""

from typing import Any

from memeray.data.roles import HELD_OUT
from memeray.data.rows import memes_in
from memeray.data.slices import slice_columns
from memeray.inference.saved import SavedModel
from memeray.stages.evaluate import scores_of
from memeray.stages.ingest import ingest
from memeray.stages.pipeline import Job, Pipeline
from memeray.stages.sources import full_name
from memeray.store.artifacts import Artifact, Spec

PAGE = "report.html"


def evaluation_report(pipeline: Pipeline, model: SavedModel, evaluation: Artifact) -> Artifact:
    settings = pipeline.settings
    dataset, source = ingest(pipeline, settings.data.source), full_name(settings.data.source)

    def build(job: Job) -> dict[str, Any]:
        from memeray.reports.evaluation import Subject, evaluation_files, worst_mistakes

        scores = scores_of(evaluation)
        if (is_held_out := scores["role"] == HELD_OUT).any():
            scores = scores[is_held_out].reset_index(drop=True)
        columns, memes = slice_columns(dataset.shards, scores, settings.report.slices), None
        if settings.report.show_memes:
            memes = memes_in(dataset.shards.look_up(worst_mistakes(scores), ["image", "caption", "ocr"]))
        subject = Subject(settings.name, model.fingerprint, model.description, source, evaluation.result["metrics"])
        files = evaluation_files(subject, scores, columns, settings.report.false_positive_rate, memes)
        job.write_report(files)
        return {}

    # The data's fingerprint leaves out the columns that only slices read, and ingest's key does not.
    inputs = {"evaluate": evaluation.key, "ingest": dataset.artifact.key}
    return pipeline.make(
        Spec("report", 2, settings.pick("report", "name") | {"data": source}, inputs), build, [evaluation]
    )
