"""A sweep's trials, and the ledger from which it resumes."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Protocol

from memeray.errors import check_format
from memeray.store.location import Location

FORMAT = 1
NO_DISTILLATION = {"distill.weight": 0.0}

Values = dict[str, Any]
"""Settings by dotted key, over the sweep's own."""
State = Literal["waiting", "running", "finished", "stopped", "failed", "crashed"]
"""A `failed` trial would fail again, as a diverging one does. A `crashed` one lost its workers."""


def loss_on_labels(epoch: dict[str, float]) -> float:
    """For each labelled row. The whole loss holds λ and the pool, and so cannot be compared between trials."""
    return epoch.get("supervised_loss", epoch["loss"]) / epoch.get("labelled", 1)


@dataclass(frozen=True)
class Course:
    """What training with some settings comes down to."""

    key: str
    """Equal for settings that give the same student, such as no distillation and a gate that passes no row."""
    first_epoch: str | None = None
    """Equal for settings whose first epoch is the same. None if distillation acts in it."""
    coverage: float = 0.0
    """Share of the training rows that are distilled."""
    least_epochs: int = 1
    """Until then, distillation has not acted at its full weight."""


@dataclass
class Trial:
    name: str
    values: Values
    course: Course
    state: State = "waiting"
    history: list[dict[str, float]] = field(default_factory=list)
    error: str | None = None
    same_as: str | None = None
    """The earlier trial of the same course, whose results these are."""
    held_out: list[float] | None = None
    """A rerun's margins."""
    seconds: float = 0.0
    ended_at: float | None = None

    @property
    def has_ended(self) -> bool:
        return self.state not in ("waiting", "running")

    @property
    def has_result(self) -> bool:
        return self.state in ("finished", "stopped")

    @property
    def val_auroc(self) -> float:
        """Of its best epoch, which is the one that a student keeps."""
        return max(epoch["val_auroc"] for epoch in self.history)

    @property
    def summary(self) -> str:
        """Once it has ended."""
        state = f"equals {self.same_as}" if self.same_as else self.state
        outcome = self.error or f"validation AUROC {self.val_auroc:.4f} in {len(self.history)} epochs"
        return f"{self.name} {state}: {outcome}"

    @property
    def distilled_auroc(self) -> float:
        """The best of the epochs in which distillation acted, or 0 if there were none."""
        acted = self.history[bool(self.course.first_epoch) :] if self.course.coverage and self.has_result else []
        return max((epoch["val_auroc"] for epoch in acted), default=0)


class Agenda(Protocol):
    """What decides which trials run, and for how long."""

    def upcoming(self) -> Trial | None: ...

    def start(self, trial: Trial) -> None: ...

    def observe(self, trial: Trial, outcome: dict[str, Any]) -> bool: ...

    def crash(self, trial: Trial, cause: str) -> None: ...


@dataclass
class Ledger:
    """It outlives the sweep, so that one with more trials or seeds carries on from it."""

    file: Location
    trials: list[Trial] = field(default_factory=list)
    """The control, then the search's."""
    reruns: list[Trial] = field(default_factory=list)

    @classmethod
    def open(cls, file: Location) -> "Ledger":
        if not file.is_file():
            return cls(file)
        stored = file.read_json()
        check_format(stored["format"], FORMAT, file)
        return cls(file, *([_resumed(entry) for entry in stored[kind]] for kind in ("trials", "reruns")))

    def save(self) -> None:
        entries = {"trials": list(map(asdict, self.trials)), "reruns": list(map(asdict, self.reruns))}
        self.file.write_json({"format": FORMAT} | entries)


def _resumed(entry: dict[str, Any]) -> Trial:
    trial = Trial(course=Course(**entry.pop("course")), **entry)
    if trial.state in ("running", "crashed"):
        trial.state, trial.error = "waiting", None
    return trial
