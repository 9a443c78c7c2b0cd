"""An ablation's students. Each trains in a process of its own, so that its peak memory is its own."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from memeray.data.examples import Examples
from memeray.data.roles import HELD_OUT, VAL
from memeray.data.rows import KEY
from memeray.errors import Failure, UserError
from memeray.progress import Update, ignore, say
from memeray.runtime.feed import RayFeed
from memeray.runtime.process import peak_memory
from memeray.runtime.room import await_trials
from memeray.search.arms import Queue
from memeray.search.trials import Course, Trial, Values
from memeray.stages.pipeline import Job, Pipeline, worksite
from memeray.stages.soft_labels import write_logits
from memeray.stages.student_plan import StudentPlan
from memeray.store.artifacts import Artifact, Spec, Store, digest
from memeray.tracking.children import Children


@dataclass(frozen=True)
class Run:
    name: str
    values: Values
    plan: StudentPlan
    held_out: pd.DataFrame
    held_out_inputs: Artifact
    held_out_examples: Examples

    @cached_property
    def spec(self) -> Spec:
        """Says nothing of the ablation, so that another one with more arms or seeds finds it."""
        inputs = {"student": self.plan.spec.key, "held_out": self.held_out_inputs.key}
        return Spec("ablation-run", 1, inputs=inputs | {"rows": digest(self.held_out["id"].tolist())})


@dataclass
class _Trainer:
    runs: dict[str, Run]
    store: Store

    def __call__(self, name: str, epochs: int) -> dict[str, Any]:
        """To the end, whatever `epochs` is: reading a checkpoint between epochs would add to the peak memory."""
        from memeray.models.bitfit import count_parameters
        from memeray.training.classifier import Task, score

        run, plan = self.runs[name], self.runs[name].plan
        site = worksite(plan.settings.precision, plan.settings.cluster, self.store.checkpoint(run.spec), ignore)
        model = site.compute.place(plan.new_student(plan.load_backbone()))
        position = plan.fit(model, site)
        costs = count_parameters(model) | peak_memory() | {"epochs": len(position.history), "seconds": position.seconds}
        tasks = {VAL: plan.task, HELD_OUT: Task(run.held_out, RayFeed(run.held_out_examples), len(plan.classes))}
        logits = [own for role, task in tasks.items() for own in score(model, task, task.numbers(role), site).tolist()]
        return {"history": position.history, "costs": costs, "logits": logits}


def train_runs(pipeline: Pipeline, job: Job, runs: list[Run]) -> None:
    """Each becomes an artifact as it ends: its logits for the validation and the held-out rows, and its costs."""
    store, children = pipeline.store, Children(pipeline.tracker, job.run)
    left = {run.name: run for run in runs if not store.find(run.spec)}
    if not left:
        return

    def on_change(trial: Trial, outcome: dict[str, Any]) -> None:
        children.show(trial)
        if trial.state == "finished":
            run, folder = left[trial.name], store.draft(left[trial.name].spec)
            rows = pd.concat([run.plan.rows.loc[run.plan.rows["role"] == VAL, KEY], run.held_out[KEY]])
            write_logits(folder, rows, outcome["logits"])
            store.publish(run.spec, folder, outcome["costs"] | {"history": trial.history}, job.run.id)
        if trial.has_ended:
            say(f"ablate: {trial.summary}")
        job.report(Update(sum(own.has_ended for own in queue.trials), len(left)))

    queue = Queue([Trial(name, run.values, Course(run.spec.key)) for name, run in left.items()], on_change)
    # For all the runs, so that the last of a resumed ablation is not timed on more cores than the rest.
    resources, parallel = await_trials(pipeline.settings.cluster, len(runs))
    say(f"ablate: {len(left)} of {len(runs)} students to train, {parallel} at a time, each on {resources}")
    from memeray.runtime.tune import run_trials

    try:
        run_trials(queue, lambda trial: trial.name, _Trainer(left, store), resources, parallel, reuses_actors=False)
    finally:
        children.close()
    for trial in queue.trials:
        if trial.state != "finished":
            raise (Failure if trial.state == "crashed" else UserError)(trial.summary)
