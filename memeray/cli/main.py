"""Arguments to settings, and errors to exit statuses. Nothing heavy is imported until the settings are known good."""

import argparse
import atexit
import gc
import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from memeray.cli.arguments import ON_A_MODEL, SCORING, parse
from memeray.errors import Failure, Refusal, UserError

if TYPE_CHECKING:
    from memeray.store.location import Location

_UNTRACKED = (*SCORING, "store")
_PASSED_ON = ("model", "int8", "image", "text", "name", "min_precision", "max_false_positive_rate")
_REFUSED = 3
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
# Read at import by the libraries, here and in the processes of an embedded Ray.
_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error", "TOKENIZERS_PARALLELISM": "false"}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    # The libraries make a million lasting objects, and searching those for garbage costs seconds at each end.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    try:
        _run(arguments)
    except UserError as error:
        print(f"memeray: {error}", file=sys.stderr)
        sys.exit(_REFUSED if isinstance(error, Refusal) else 2)
    except Failure as error:
        print(f"memeray: {error} The same command resumes.", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        print("memeray: interrupted. The same command resumes.", file=sys.stderr)
        sys.exit(130)


def _run(arguments: argparse.Namespace) -> None:
    from memeray.config.loading import load_data, load_settings
    from memeray.config.spaces import count_trials, load_space

    settings = load_settings(arguments.recipe, arguments.data, arguments.settings)
    names_data = arguments.recipe or arguments.data or any(key.startswith("data.source=") for key in arguments.settings)
    if arguments.command in ON_A_MODEL and not names_data:
        # The demo's data must not stand in unasked for the data that a real model is judged on.
        settings = load_settings("paper", None, [f"name={settings.name}", *arguments.settings])
    extras = {name: getattr(arguments, name) for name in _PASSED_ON if name in arguments}
    if "on" in arguments:
        extras["on"] = [*map(load_data, arguments.on), *[settings.data] * bool(settings.data.source)]
    if "space" in arguments:
        space = load_space(arguments.space, settings)
        extras |= {"space": space, "trials": count_trials(space, arguments.trials)}
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    from memeray.cli.summary import summarise
    from memeray.stages.pipeline import Pipeline
    from memeray.store.artifacts import Store

    # Ray prints to standard output when a worker dies, even as the process exits, and that is for the result alone.
    results, sys.stdout = sys.stdout, sys.stderr
    pipeline = Pipeline(settings, Store(_lasting(arguments.store)))
    if getattr(arguments, "out", None):
        extras["out"] = _lasting(arguments.out)
    if "clean" in arguments:
        extras["clean_after_days"] = arguments.days if arguments.clean else None
    commands = import_module(f"memeray.stages.{'predict' if arguments.command in SCORING else 'commands'}")
    with pipeline.tracker.session(sends_outbox=arguments.command not in _UNTRACKED):
        output = getattr(commands, arguments.command.replace("-", "_"))(pipeline, **extras)
    if arguments.command not in _UNTRACKED:
        output["mlflow"] = pipeline.tracker.ui
    print(json.dumps(output) if arguments.json else summarise(output), file=results, flush=True)
    if output.get("promoted") is False:
        sys.exit(_REFUSED)


def _lasting(uri: str) -> "Location":
    from memeray.store.location import Location

    location = Location.parse(uri)
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "working_dir_files" in Path(location.path).parts:
        raise UserError(
            f"{uri} lies in the job's copy of its working folder, which Ray deletes. Give an absolute path."
        )
    return location
