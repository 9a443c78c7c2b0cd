"""What a sweep searches: for each setting, a list of values or a range."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from memeray.config.loading import changed, read_yaml
from memeray.config.settings import Section, Settings
from memeray.errors import UserError

_SHIPPED = resources.files("memeray.recipes") / "spaces"
_DEFAULT_TRIALS = 16
_MOST_TRIALS = 1000
_FIXED = ("student.seed", "student.architecture", "student.start_from", "distill.unlabelled")


class _Bounds(Section):
    low: Any
    high: Any
    log: bool = False


@dataclass(frozen=True)
class Range:
    """Of whole numbers, if the setting takes only those."""

    low: float
    high: float
    log: bool = False


Space = dict[str, list[Any] | Range]


def space_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in _SHIPPED.iterdir() if file.name.endswith(".yaml"))


def load_space(name: str, settings: Settings) -> Space:
    file = _SHIPPED / f"{name}.yaml" if name in space_names() else Path(name).expanduser()
    if not file.is_file():
        raise UserError(f"The space {name} is neither a YAML file nor one of {', '.join(space_names())}.")
    content = read_yaml(file)
    if not isinstance(content, dict) or not content:
        raise UserError(f"{name} names no setting to search. Write lines such as `distill.tau: [0.6, 0.8]`.")
    try:
        space = {key: _dimension(key, given, settings) for key, given in _entries(content)}
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    if all(key.startswith("distill.") for key in space) and not may_distil(space, settings):
        raise UserError(f"With distill.weight=0, every trial of {name} equals the control. Set or search a weight.")
    return space


def may_distil(space: Space, settings: Settings) -> bool:
    return space.get("distill.weight", [settings.distill.weight]) != [0]


def grid_size(space: Space) -> float:
    """Infinite unless every setting has a list."""
    return math.prod(len(values) if isinstance(values, list) else math.inf for values in space.values())


def count_trials(space: Space, asked: int | None) -> int:
    """A grid is run whole unless fewer trials are asked for, and has no more than that to give."""
    size = grid_size(space)
    trials = min(size, asked) if asked is not None else _DEFAULT_TRIALS if math.isinf(size) else size
    if not 1 <= trials <= _MOST_TRIALS:
        raise UserError(f"A sweep has 1 to {_MOST_TRIALS:,} trials, not {trials:,}. Set --trials within that.")
    return int(trials)


def _entries(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Keys may be dotted, or nested as in a recipe."""
    for name, given in content.items():
        if isinstance(given, Mapping) and given and not prefix and "." not in str(name) and "low" not in given:
            yield from _entries(given, f"{name}.")
        else:
            yield f"{prefix}{name}", given


def _dimension(key: str, given: Any, settings: Settings) -> list[Any] | Range:
    def checked(value: Any) -> Any:
        found = changed(settings, {key: value}).value(key)
        if not key.startswith(("student.", "distill.")) or key in _FIXED:
            raise UserError(
                f"{key} cannot be searched. A sweep searches student.* and distill.*, apart from {', '.join(_FIXED)}."
            )
        return found

    if isinstance(given, list) and given:
        return list(dict.fromkeys(map(checked, given)))
    try:
        bounds = _Bounds.model_validate(given)
    except ValidationError:
        raise UserError(
            f"{key} needs a list such as [1, 2], or a range such as {{low: 1, high: 4, log: true}}."
        ) from None
    low, high = checked(bounds.low), checked(bounds.high)
    if not (isinstance(low, int | float) and isinstance(high, int | float) and low < high):
        raise UserError(f"{key} cannot range from {low} to {high}. Give two rising numbers, or a list.")
    if bounds.log and low <= 0:
        raise UserError(f"{key} cannot have a log range from {low}. Start it above 0.")
    return Range(low, high, bounds.log)
