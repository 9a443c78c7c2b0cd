"""Settings from a recipe and `key=value` overrides."""

import difflib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from memeray.config.settings import Data, Section, Settings, flatten
from memeray.errors import UserError

_SHIPPED = resources.files("memeray.recipes")
_DATA_KEYS = ("data.source", "dapt.data", "distill.unlabelled")


def recipe_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in _SHIPPED.iterdir() if file.name.endswith(".yaml"))


def fields(section: type[Section] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting, under its dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def load_settings(recipe: str | None = None, data: str | None = None, overrides: Sequence[str] = ()) -> Settings:
    given = dict(map(_parse_override, overrides))
    if data is not None:
        given["data.source"] = data
    default_recipe = "demo" if all(given.get(key) in (None, "demo") for key in _DATA_KEYS) else "paper"
    return _settings(_read_recipe(recipe or default_recipe) | given)


def load_data(name: str) -> Data:
    """A dataset as it is, or as a recipe file describes it."""
    data = load_settings(name).data if name.lower().endswith((".yaml", ".yml")) else Data(source=name)
    if not data.source:
        raise UserError(f"{name} names no data. Give it a data.source.")
    return data


def changed(settings: Settings, values: Mapping[str, Any]) -> Settings:
    return _settings(flatten(settings.model_dump(exclude_unset=True)) | dict(values))


def command_line(command: str, settings: Settings, store: str) -> str:
    """The nearest shipped recipe, and whatever differs from it."""
    wanted = flatten(settings.of_the_model())
    data = wanted.pop("data.source")

    def overrides(recipe: str) -> list[str]:
        base = flatten(load_settings(recipe).of_the_model())
        return [f"{key}={as_override(value)}" for key, value in wanted.items() if value != base[key]]

    recipe = min(recipe_names(), key=lambda name: len(overrides(name)))
    return shlex.join(["memeray", command, "--recipe", recipe, "--data", data, "--store", store, *overrides(recipe)])


def read_yaml(file: Traversable) -> Any:
    try:
        return yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None


def _settings(values: Mapping[str, Any]) -> Settings:
    known = [key for key, _ in fields()]
    nested: dict[str, Any] = {}
    for key, value in values.items():
        if key not in known:
            raise UserError(f"There is no setting {key}. The nearest is {_nearest(key, known)}.")
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Settings.model_validate(nested)
    except ValidationError as error:
        raise UserError(" ".join(map(_describe, error.errors()))) from None


def _nearest(key: str, known: list[str]) -> str:
    same_name = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
    return difflib.get_close_matches(key, same_name or known, n=1, cutoff=0)[0]


def _describe(problem: Mapping[str, Any]) -> str:
    if not problem["loc"]:
        return str(problem["ctx"]["error"])
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    return f"{key} cannot be {problem['input']!r}. {problem['msg']}."


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"Cannot read the argument {override!r}. Settings are written key=value, as in seed=1.")
    if text in ("", "null"):
        return key, None
    if text.startswith("[") and text.endswith("]"):
        return key, [item.strip() for item in text[1:-1].split(",") if item.strip()]
    # Left as text for pydantic: YAML would turn a folder named 007 or no into a number or a boolean.
    return key, text


def as_override(value: Any) -> str:
    return "null" if value is None else f"[{','.join(value)}]" if isinstance(value, list) else str(value)


def _read_recipe(recipe: str, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The recipe's values by dotted key, over those of the recipe that it extends."""
    if recipe in recipe_names():
        shipped = flatten(read_yaml(_SHIPPED / f"{recipe}.yaml"))
        return (_read_recipe(shipped.pop("extends")) if "extends" in shipped else {}) | shipped
    folder = children[-1].parent if children else Path()
    path = (folder / Path(recipe).expanduser()).resolve()
    if not path.is_file():
        raise UserError(f"The recipe {recipe} is neither a YAML file nor one of {', '.join(recipe_names())}.")
    if path in children:
        raise UserError(f"{path} extends itself. Make it extend one of {', '.join(recipe_names())}.")
    content = read_yaml(path)
    if not isinstance(content, dict) or "extends" not in content:
        raise UserError(f"{path} needs a line such as `extends: paper`, naming the recipe that it changes.")
    return _read_recipe(str(content.pop("extends")), (*children, path)) | flatten(content)
