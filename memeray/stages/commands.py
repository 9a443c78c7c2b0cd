"""What each command runs, and the object that it prints."""

from typing import Any

from memeray.inference import saved
from memeray.stages import dapt as dapt_stage
from memeray.stages import evaluate as evaluate_stage
from memeray.stages import ingest as ingest_stage
from memeray.stages import predict as predict_stage
from memeray.stages import soft_labels as soft_labels_stage
from memeray.stages import student as student_stage
from memeray.stages import teacher as teacher_stage
from memeray.stages.pipeline import Pipeline
from memeray.store.artifacts import Artifact
from memeray.store.location import Location
from memeray.tracking.registry import fetch_registered, register

Output = dict[str, Any]


def ingest(pipeline: Pipeline) -> Output:
    artifact = ingest_stage.ingest(pipeline, pipeline.settings.data.source).artifact
    return {"uri": str(artifact.folder)} | _pick(artifact, "splits", "rejected")


def dapt(pipeline: Pipeline) -> Output:
    artifact = dapt_stage.dapt(pipeline)
    return {"backbone": str(artifact.folder / dapt_stage.BACKBONE)} | _pick(artifact, "rows", "final_loss")


def teacher(pipeline: Pipeline) -> Output:
    artifact = teacher_stage.teacher(pipeline)
    return {"uri": str(artifact.folder)} | _pick(artifact, "members")


def soft_labels(pipeline: Pipeline) -> Output:
    labels, export = soft_labels_stage.soft_labels(pipeline), soft_labels_stage.export_soft_labels(pipeline)
    return {"uri": str(labels.folder), "export": str(export.folder)} | _pick(export, "coverage")


def student(pipeline: Pipeline) -> Output:
    artifact = student_stage.student(pipeline)
    where = {"model": str(artifact.folder / saved.IN_ARTIFACT), "registered": register(pipeline.tracker, artifact)}
    return where | _pick(artifact, "metrics", "trainable_parameters", "total_parameters")


def run(pipeline: Pipeline) -> Output:
    output, artifact = student(pipeline), student_stage.student(pipeline)
    if pipeline.settings.distill.weight:
        output["soft_labels"] = str(soft_labels_stage.export_soft_labels(pipeline).folder)
    return output | _evaluation(evaluate_stage.evaluate(pipeline, artifact.folder / saved.IN_ARTIFACT, artifact))


def evaluate(pipeline: Pipeline, model: str) -> Output:
    return {"model": model} | _evaluation(evaluate_stage.evaluate(pipeline, _find_model(pipeline, model)))


def predict(pipeline: Pipeline, model: str, out: Location) -> Output:
    return {"out": str(out)} | predict_stage.predict(pipeline, _find_model(pipeline, model), out)


def _find_model(pipeline: Pipeline, uri: str) -> Location:
    return fetch_registered(pipeline.tracker, uri) if uri.startswith("models:/") else Location.parse(uri)


def _evaluation(artifact: Artifact) -> Output:
    return {"evaluation": str(artifact.folder / evaluate_stage.METRICS)} | _pick(artifact, "metrics")


def _pick(artifact: Artifact, *names: str) -> Output:
    return {name: artifact.result[name] for name in names}
