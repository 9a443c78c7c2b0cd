"""What each command runs, and the object that it prints. `predict` and `explain` are apart, as they need less."""

from typing import Any

from memeray.config.loading import changed
from memeray.config.settings import Data
from memeray.config.spaces import Space
from memeray.data.roles import TRAIN
from memeray.inference.saved import IN_ARTIFACT, SavedModel
from memeray.stages import ablate as ablate_stage
from memeray.stages import calibrate as calibrate_stage
from memeray.stages import dapt as dapt_stage
from memeray.stages import evaluate as evaluate_stage
from memeray.stages import export as export_stage
from memeray.stages import matrix as matrix_stage
from memeray.stages import promote as promote_stage
from memeray.stages import soft_labels as soft_labels_stage
from memeray.stages import student as student_stage
from memeray.stages import sweep as sweep_stage
from memeray.stages import teacher as teacher_stage
from memeray.stages.data_summary import data_summary
from memeray.stages.evaluation_report import PAGE, evaluation_report
from memeray.stages.pipeline import Pipeline, once
from memeray.stages.saved_models import for_judging, open_model
from memeray.store.artifacts import Artifact
from memeray.store.inventory import take_inventory
from memeray.tracking.champions import roll_back
from memeray.tracking.registry import register

Output = dict[str, Any]


def ingest(pipeline: Pipeline) -> Output:
    return data_summary(pipeline)


def dapt(pipeline: Pipeline) -> Output:
    artifact = dapt_stage.dapt(pipeline)
    return {"backbone": str(artifact.folder / dapt_stage.BACKBONE)} | _pick(artifact, "rows", "final_loss")


def teacher(pipeline: Pipeline) -> Output:
    artifact = teacher_stage.teacher(pipeline)
    return {"uri": str(artifact.folder)} | _pick(artifact, "members")


def soft_labels(pipeline: Pipeline) -> Output:
    labels, export = soft_labels_stage.soft_labels(pipeline, TRAIN), soft_labels_stage.export_soft_labels(pipeline)
    return (
        {"uri": str(labels.folder), "export": str(export.folder)} | _pick(labels, "members") | _pick(export, "coverage")
    )


def student(pipeline: Pipeline) -> Output:
    artifact, model = student_stage.student(pipeline), _student_model(pipeline)
    version = register(pipeline.tracker, model, artifact.run_id, artifact.key)
    where = {"model": str(model.folder), "registered": version.uri}
    return where | _pick(artifact, "metrics", "trainable_parameters", "total_parameters")


def run(pipeline: Pipeline) -> Output:
    output, artifact = student(pipeline), student_stage.student(pipeline)
    if pipeline.settings.distill.weight:
        output["soft_labels"] = str(soft_labels_stage.export_soft_labels(pipeline).folder)
    return output | _evaluation(pipeline, _student_model(pipeline), artifact)


def sweep(pipeline: Pipeline, space: Space, trials: int) -> Output:
    artifact = sweep_stage.sweep(pipeline, space, trials)
    winner = next(trial for trial in artifact.result["trials"] if trial["name"] == artifact.result["winner"])
    output = student(pipeline.under(changed(pipeline.settings, winner["settings"])))
    findings = _pick(artifact, "trials", "gains", "answer", "winner", "command")
    return findings | {name: output[name] for name in ("model", "registered")} | {"report": str(artifact.folder / PAGE)}


def ablate(pipeline: Pipeline) -> Output:
    artifact = ablate_stage.ablate(pipeline)
    return _pick(artifact, "table", "gains", "answer") | {"report": str(artifact.folder / PAGE)}


def evaluate(pipeline: Pipeline, model: str) -> Output:
    found, name = open_model(pipeline, model)
    return {"model": model} | _evaluation(for_judging(pipeline, found, name), found)


def matrix(pipeline: Pipeline, model: list[str], on: list[Data]) -> Output:
    artifact = matrix_stage.matrix(pipeline, model, on)
    return _pick(artifact, "cells") | {"report": str(artifact.folder / PAGE)}


def calibrate(
    pipeline: Pipeline,
    model: str,
    name: str | None = None,
    min_precision: float | None = None,
    max_false_positive_rate: float | None = None,
) -> Output:
    found, own_name = open_model(pipeline, model)
    # Under its own name it would become the challenger for the platform that it was trained on.
    name = changed(pipeline.settings, {"name": name or f"{own_name.removesuffix('-calibrated')}-calibrated"}).name
    pipeline = for_judging(pipeline, found, name)
    artifact = calibrate_stage.calibrate(pipeline, found, min_precision, max_false_positive_rate)
    made = SavedModel.open(artifact.folder / IN_ARTIFACT)
    output: Output = {"model": str(made.folder)}
    if not made.description.exported:
        output["registered"] = register(pipeline.tracker, made, artifact.run_id, artifact.key).uri
    return output | {name: artifact.result.get(name) for name in ("rows", "threshold", "rates")}


def promote(pipeline: Pipeline, model: str | None) -> Output:
    return promote_stage.promote(pipeline, model)


def rollback(pipeline: Pipeline) -> Output:
    former, restored = roll_back(pipeline.tracker, pipeline.settings.name)
    return {"champion": restored.uri, "former_champion": former.uri}


def export(pipeline: Pipeline, model: str, int8: bool = False) -> Output:
    found, name = open_model(pipeline, model)
    artifact = export_stage.export(for_judging(pipeline, found, name), found, int8)
    return {"model": str(artifact.folder / IN_ARTIFACT)} | _pick(artifact, "check")


def store(pipeline: Pipeline, clean_after_days: float | None) -> Output:
    return take_inventory(pipeline.store, clean_after_days)


@once
def _student_model(pipeline: Pipeline) -> SavedModel:
    return SavedModel.open(student_stage.student(pipeline).folder / IN_ARTIFACT)


def _evaluation(pipeline: Pipeline, model: SavedModel, made_by: Artifact | None = None) -> Output:
    evaluation = evaluate_stage.evaluate(pipeline, model, made_by)
    page = evaluation_report(pipeline, model, evaluation).folder / PAGE
    where = {"evaluation": str(evaluation.folder / evaluate_stage.METRICS), "report": str(page)}
    return _pick(evaluation, "metrics") | where


def _pick(artifact: Artifact, *names: str) -> Output:
    return {name: artifact.result[name] for name in names}
