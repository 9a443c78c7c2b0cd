"""A sweep's trials as students: what they share, and how a worker trains one an epoch at a time."""

import hashlib
import itertools
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

from memeray.config.loading import changed
from memeray.config.settings import Settings
from memeray.config.spaces import Range, Space, may_distil
from memeray.data.examples import Examples
from memeray.data.roles import HELD_OUT, POOL, VAL
from memeray.errors import UserError
from memeray.inference.calibration import margins
from memeray.progress import ignore
from memeray.runtime.feed import RayFeed
from memeray.search.trials import NO_DISTILLATION, Course, Values
from memeray.stages.pipeline import Pipeline, worksite
from memeray.stages.student_plan import StudentPlan, check_names, held_out_inputs, plan_student
from memeray.store.artifacts import digest
from memeray.store.location import Location

if TYPE_CHECKING:
    from memeray.models.compute import Compute
    from memeray.models.student import Student

# These decide what the stages before the student make.
_INPUT_KEYS = ("student.backbone", "student.top_blocks", "student.short_side", "student.max_tokens")
_MOST_VARIANTS = 16


@dataclass(frozen=True)
class Order:
    """One trial, for a worker."""

    values: Values
    checkpoint: Location
    first_epoch: Location | None
    """The checkpoint that it shares with other trials."""
    scores_held_out: bool


@dataclass
class Workshop:
    """Holds everything that any trial needs, so that no stage has to find a CPU while the trials hold them all."""

    settings: Settings
    held_out: pd.DataFrame
    plans: dict[tuple[Any, ...], StudentPlan] = field(default_factory=dict)
    held_out_examples: dict[tuple[Any, ...], Examples] = field(default_factory=dict)
    _loaded: tuple[Any, Any, dict[str, Any]] | None = None
    """In a worker: which backbone, the backbone, and its tuned parameters as they were loaded."""

    def plan(self, values: Values) -> StudentPlan:
        settings = changed(self.settings, values)
        return self.plans[_variant(settings)].under(settings)

    def course(self, values: Values) -> Course:
        plan, undistilled = self.plan(values), self.plan(values | NO_DISTILLATION).spec.key
        distill, first_epoch = plan.settings.distill, digest([undistilled, "first epoch"])
        passed = plan.distilled[plan.rows["role"] != VAL]
        acts_at_once = not distill.ramp_epochs or plan.distilled[plan.rows["role"] == POOL].any()
        if passed.any() and (acts_at_once or plan.epochs > 1):
            # τ acts only through the rows that it passes.
            effect = distill.model_dump() | {"tau": hashlib.sha256(passed.tobytes()).hexdigest()}
            shared = None if acts_at_once else first_epoch
            return Course(digest([undistilled, effect]), shared, float(passed.mean()), distill.ramp_epochs + 1)
        return Course(undistilled, first_epoch)

    def __call__(self, order: Order, epochs: int) -> dict[str, Any]:
        from memeray.training import workers
        from memeray.training.classifier import Task, score

        started, plan = time.monotonic(), self.plan(order.values)
        shared = order.first_epoch if epochs == 1 and not order.checkpoint.is_file() else None
        site = worksite(self.settings.precision, self.settings.cluster, shared or order.checkpoint, ignore)
        model = self._new_student(plan, site.compute)
        position = plan.fit(model, site, pause_after=epochs)
        if shared and workers.rank() == 0:
            shared.copy_to(order.checkpoint)
        outcome: dict[str, Any] = {"history": position.history, "finished": position.finished}
        if position.finished and order.scores_held_out:
            task = Task(self.held_out, RayFeed(self.held_out_examples[_variant(plan.settings)]), len(plan.classes))
            outcome["held_out"] = margins(score(model, task, task.numbers(HELD_OUT), site)).tolist()
        return outcome | {"seconds": time.monotonic() - started}

    def _new_student(self, plan: StudentPlan, compute: "Compute") -> "Student":
        from memeray.models.bitfit import trainable

        wanted = _variant(plan.settings), plan.settings.student.tuning
        if self._loaded is None or self._loaded[0] != wanted:
            self._loaded = None
            backbone = compute.place(plan.new_student(plan.load_backbone())).backbone
            as_loaded = {name: tensor.detach().to("cpu", copy=True) for name, tensor in trainable(backbone).items()}
            self._loaded = wanted, backbone, as_loaded
        _, backbone, as_loaded = self._loaded
        backbone.load_state_dict(as_loaded, strict=False)
        backbone.zero_grad()
        return plan.new_student(backbone).to(compute.device)


def prepare_workshop(pipeline: Pipeline, space: Space, held_out: pd.DataFrame) -> Workshop:
    settings = pipeline.settings
    teacher = {"distill.weight": float(may_distil(space, settings))}
    variants = [pipeline.under(changed(settings, values | teacher)) for values in _input_values(space)]
    for variant in variants:
        check_names(variant)
    workshop = Workshop(settings, held_out)
    for variant in variants:
        workshop.plans[_variant(variant.settings)] = plan_student(variant)
        workshop.held_out_examples[_variant(variant.settings)] = held_out_inputs(variant)[1]
    return workshop


def _variant(settings: Settings) -> tuple[Any, ...]:
    return tuple(map(settings.value, _INPUT_KEYS))


def _input_values(space: Space) -> list[Values]:
    """The control's, then every combination that the space holds."""
    lists = {
        key: range(int(values.low), int(values.high) + 1) if isinstance(values, Range) else values
        for key, values in space.items()
        if key in _INPUT_KEYS
    }
    combinations = list(itertools.islice(itertools.product(*lists.values()), _MOST_VARIANTS + 1))
    if len(combinations) > _MOST_VARIANTS:
        raise UserError(
            f"Each value of {' and '.join(lists)} needs the memes prepared again, so a sweep takes at most "
            f"{_MOST_VARIANTS} combinations. List fewer values."
        )
    return [{}, *(dict(zip(lists, values, strict=True)) for values in combinations if values)]
