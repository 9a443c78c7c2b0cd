"""Ablate: the paper's study. Each arm is trained on several seeds, and judged on the same held-out rows."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from memeray.config.loading import changed
from memeray.data.roles import HELD_OUT, TRAIN, VAL
from memeray.errors import Failure
from memeray.search.arms import arms, chain
from memeray.search.trials import Values
from memeray.stages.ablation_runs import Run, train_runs
from memeray.stages.pipeline import Job, Pipeline
from memeray.stages.probe import probe_scores
from memeray.stages.rows import held_out_rows, labelled_rows
from memeray.stages.soft_labels import export_soft_labels, logits_for, soft_labels
from memeray.stages.sources import full_name
from memeray.stages.student_plan import check_names, held_out_inputs, plan_student
from memeray.store.artifacts import Artifact, Spec

if TYPE_CHECKING:
    from memeray.search.ablation import Outcome

Scores = tuple[Artifact, Artifact]
"""Whose logits cover the validation rows, and the held-out rows."""


def ablate(pipeline: Pipeline) -> Artifact:
    study = _Study(pipeline)
    inputs = {run.name.replace(", ", "_"): run.spec.key for own in study.runs.values() for run in own}
    inputs |= {own.key: own.key for scores in study.references.values() for pair in scores for own in pair}
    shown = pipeline.settings.pick("name", "ablate.folds") | {"data": full_name(pipeline.settings.data.source)}
    return pipeline.make(Spec("ablate", 1, shown, inputs), study.build)


class _Study:
    """Makes all that the students share, so that no stage has to find a CPU while they hold them all."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, settings, self.variants = pipeline, pipeline.settings, dict[str, Pipeline]()
        chosen, seeds = arms(settings), range(settings.ablate.seeds)
        folds: list[Values] = [{"data.fold": seed} if settings.ablate.folds else {} for seed in seeds]
        for values in chosen.values():
            check_names(self._under(values | folds[-1]))
        # The last arm has seen the most, so its held-out rows suit them all.
        self.judges = [self._under([*chosen.values()][-1] | fold) for fold in folds]
        for judge in self.judges:
            held_out_rows(judge)
        self.runs = {
            arm: [self._run(arm, values | fold, seed) for seed, fold in enumerate(folds)]
            for arm, values in chosen.items()
        }
        self.references: dict[str, list[Scores]] = {"probe": self._scores(probe_scores)}
        self.coverage = None
        if self.judges[0].settings.distill.weight:
            self.coverage = export_soft_labels(self.judges[0]).result["coverage"]
            if not settings.teacher.soft_labels:
                self.references["teacher"] = self._scores(soft_labels)

    def _under(self, values: Values) -> Pipeline:
        settings = changed(self.pipeline.settings, values)
        return self.variants.setdefault(repr(settings), self.pipeline.under(settings))

    def _run(self, arm: str, values: Values, number: int) -> Run:
        variant, seed = self._under(values), (self.pipeline.settings.student_seed + number) % 2**32
        plan = plan_student(variant).under(changed(variant.settings, {"student.seed": seed}))
        name, values = f"{arm}, seed {seed}", values | {"student.seed": seed}
        return Run(name, values, plan, held_out_rows(variant), *held_out_inputs(variant))

    def _scores(self, stage: Callable[[Pipeline, str], Artifact]) -> list[Scores]:
        return [(stage(judge, TRAIN), stage(judge, HELD_OUT)) for judge in self.judges]

    def build(self, job: Job) -> dict[str, Any]:
        from memeray.reports.ablation import Subject, ablation_files
        from memeray.search.ablation import findings

        settings, shared = self.pipeline.settings, list(self.pipeline.used.values())
        train_runs(self.pipeline, job, [run for own in self.runs.values() for run in own])
        scores = self.references | {arm: list(map(self._trained, own)) for arm, own in self.runs.items()}
        outcomes = {arm: list(map(_outcome, self.judges, own)) for arm, own in scores.items()}
        result = findings(outcomes, list(chain(settings)), on_the_same_rows=not settings.ablate.folds)
        stages = pd.DataFrame({"stage": own.spec.stage, "seconds": own.result["seconds"]} for own in shared)
        seconds = stages.groupby("stage", sort=False)["seconds"].sum().to_dict()
        subject = Subject(settings, full_name(settings.data.source), outcomes, self.coverage, seconds)
        job.write_report(ablation_files(subject, result))
        return result

    def _trained(self, run: Run) -> Scores:
        if not (found := self.pipeline.store.find(run.spec)):
            raise Failure(f"The result of {run.name} was removed from the store.")
        return found, found


def _outcome(judge: Pipeline, scores: Scores) -> "Outcome":
    from memeray.search.ablation import Outcome, Scored

    labelled = labelled_rows(judge)
    val, held_out = (
        Scored(rows["label"].to_numpy(np.int64), logits_for(rows, artifact))
        for rows, artifact in zip((labelled[labelled["role"] == VAL], held_out_rows(judge)), scores, strict=True)
    )
    return Outcome(val, held_out, scores[1].result if "history" in scores[1].result else {})
