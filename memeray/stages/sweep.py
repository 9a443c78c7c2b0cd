"""Sweep: many students on shared inputs, a verdict on held-out rows, and the page that gives it."""

from dataclasses import asdict
from typing import Any

from memeray.config.loading import changed, command_line
from memeray.config.settings import DATA_NAMES, MODEL_NAMES, Settings
from memeray.config.spaces import Range, Space
from memeray.data.roles import TRAIN
from memeray.errors import Failure, UserError
from memeray.progress import Update, say
from memeray.runtime.room import await_trials
from memeray.search.schedule import Schedule
from memeray.search.trials import NO_DISTILLATION, Ledger, Trial, Values
from memeray.stages.backbones import absolute_name
from memeray.stages.pipeline import Job, Pipeline
from memeray.stages.rows import held_out_rows
from memeray.stages.sources import full_name
from memeray.stages.student_plan import check_names
from memeray.stages.trials import Order, Workshop, prepare_workshop
from memeray.store.artifacts import Artifact, Spec
from memeray.store.location import Location
from memeray.tracking.children import Children


def sweep(pipeline: Pipeline, space: Space, size: int) -> Artifact:
    settings = pipeline.settings
    check_names(pipeline.under(changed(settings, NO_DISTILLATION)))
    workshop = prepare_workshop(pipeline, space, held_out_rows(pipeline))
    upstream = {artifact.key: artifact for plan in workshop.plans.values() for artifact in plan.upstream.values()}
    search = Spec(
        "search",
        1,
        settings.pick("seed", "distill")
        | {f"space.{key}": asdict(own) if isinstance(own, Range) else own for key, own in space.items()},
        {"control": workshop.plan(NO_DISTILLATION).spec.key} | {key: key for key in upstream},
    )
    extent = {"trials": str(size), "seeds": str(settings.sweep.seeds), "command": _command(pipeline, {})}
    spec, store = Spec("sweep", 1, search.settings, {"search": search.key} | extent), pipeline.store
    if (stored := store.find(spec)) and any(trial["state"] == "crashed" for trial in stored.result["trials"]):
        say("sweep: trying the crashed trials again")
        store.withdraw(spec)

    def build(job: Job) -> dict[str, Any]:
        return _Sweep(pipeline, workshop, job, space, size, search).run()

    return pipeline.make(spec, build, list(upstream.values()), run_key=search.key)


def _command(pipeline: Pipeline, values: Values) -> str:
    """It gives the same student from any folder, and with no recipe file."""
    settings: Settings = changed(pipeline.settings, values)
    names: Values = {key: full_name(name) for key, name in settings.names(*DATA_NAMES).items() if name}
    for key, name in settings.names(*MODEL_NAMES).items():
        names[key] = list(map(absolute_name, name)) if isinstance(name, list) else name and absolute_name(name)
    return command_line("student", changed(settings, names), str(pipeline.store.root))


class _Sweep:
    def __init__(self, pipeline: Pipeline, workshop: Workshop, job: Job, space: Space, size: int, search: Spec) -> None:
        self.pipeline, self.workshop, self.job, settings = pipeline, workshop, job, pipeline.settings
        seeds = [(settings.student_seed + number) % 2**32 for number in range(1, settings.sweep.seeds + 1)]
        ledger, self.checkpoints = Ledger.open(pipeline.store.ledger(search)), pipeline.store.checkpoint(search).parent
        self.schedule = Schedule(space, size, settings.seed, seeds, ledger, workshop.course, self._on_change)
        self.children = Children(pipeline.tracker, job.run)
        self.discarded: set[str] = set()

    def run(self) -> dict[str, Any]:
        schedule = self.schedule
        try:
            for trial in schedule.trials:
                self.children.show(trial)
            if schedule.upcoming():
                resources, parallel = await_trials(self.pipeline.settings.cluster, schedule.size + 1)
                say(f"sweep: the control and {schedule.size} trials, {parallel} at a time")
                from memeray.runtime.tune import run_trials

                run_trials(schedule, self._order, self.workshop, resources, parallel)
            reruns = {arm: schedule.reruns(arm, values) for arm, values in schedule.arms().items()}
            for rerun in (rerun for own in reruns.values() for rerun in own):
                self.children.show(rerun)
        finally:
            self.children.close()
        for trial in (schedule.trials[0], *(rerun for own in reruns.values() for rerun in own)):
            if trial.state == "crashed":
                raise Failure(f"The sweep cannot do without {trial.name}, which crashed: {trial.error}")
        if not (winner := schedule.winner):
            raise UserError(f"No trial finished. The control failed with: {schedule.trials[0].error}")
        if not any(trial.has_result for trial in schedule.trials[1:]):
            first = schedule.trials[1]
            raise (Failure if first.state == "crashed" else UserError)(
                f"Every trial failed, the first with: {first.error}"
            )
        self._hand_over(winner)
        self.checkpoints.delete()
        return self._report(winner, reruns)

    def _checkpoint(self, key: str) -> Location:
        return self.checkpoints / f"{key}.safetensors"

    def _order(self, trial: Trial) -> Order:
        course, is_rerun = trial.course, "student.seed" in trial.values
        first_epoch = self._checkpoint(course.first_epoch) if course.first_epoch else None
        return Order(trial.values, self._checkpoint(course.key), first_epoch, is_rerun)

    def _on_change(self, trial: Trial) -> None:
        schedule, winner = self.schedule, self.schedule.winner
        self.children.show(trial)
        if trial.has_ended:
            say(f"sweep: {trial.summary}")
            # Only the winner's weights are needed again. A crashed trial resumes from its own.
            for ended in (*schedule.trials, trial):
                is_spent = ended.has_ended and not ended.same_as and ended.state != "crashed" and ended is not winner
                if is_spent and ended.course.key not in self.discarded:
                    self._checkpoint(ended.course.key).delete()
                    self.discarded.add(ended.course.key)
        self.job.report(Update(sum(own.has_ended for own in schedule.trials), schedule.size + 1))

    def _hand_over(self, winner: Trial) -> None:
        """The student stage finds the winner's finished checkpoint as its own, and has only to calibrate and save."""
        store, spec = self.pipeline.store, self.workshop.plan(winner.values).spec
        if self._checkpoint(winner.course.key).is_file() and not store.find(spec):
            self._checkpoint(winner.course.key).copy_to(store.checkpoint(spec))

    def _report(self, winner: Trial, reruns: dict[str, list[Trial]]) -> dict[str, Any]:
        from memeray.reports.sweep import Findings, sweep_files, trial_entry
        from memeray.search.verdict import verdict

        settings, schedule = self.pipeline.settings, self.schedule
        labels, plan = self.workshop.held_out["label"].to_numpy(), next(iter(self.workshop.plans.values()))
        is_training = (plan.rows["role"] == TRAIN).to_numpy()
        result = verdict(labels, schedule.trials, reruns) | {
            "command": _command(self.pipeline, winner.values),
            "winner": winner.name,
            "trials": list(map(trial_entry, schedule.trials)),
        }
        teacher = None
        if plan.teacher_logits is not None:
            teacher = plan.rows["label"].to_numpy()[is_training], plan.teacher_logits[is_training]
        source = full_name(settings.data.source)
        findings = Findings(settings, source, schedule.space, schedule.trials, reruns, labels, teacher)
        self.job.write_report(sweep_files(findings, result))
        return result
