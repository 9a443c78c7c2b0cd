"""Arguments to settings, and errors to exit statuses. Nothing heavy is imported until the settings are known good."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from memeray import __version__
from memeray.errors import Failure, Refusal, UserError
from memeray.store import default_store

if TYPE_CHECKING:
    from memeray.store.location import Location

COMMANDS = {
    "run": "train, register and evaluate a student, with every stage that it needs",
    "ingest": "read a dataset into checked Parquet shards",
    "dapt": "adapt the backbone to the posts by masked language modelling",
    "teacher": "embed the memes and fit the teacher",
    "soft-labels": "write the teacher's logits, their JSON Lines export and the coverage table",
    "student": "train, calibrate and register a student, with every stage that it needs",
    "sweep": "search the student's settings, and test the best against no distillation",
    "evaluate": "score a model on the validation and held-out rows, and write its report",
    "promote": "make a model the champion, if held-out rows show it to be better",
    "rollback": "make the previous champion the champion again",
    "export": "write a model as ONNX, checked against its source",
    "predict": "score one post, or every row of a dataset into a file",
    "explain": "write a page of the words and regions that moved one post's score",
    "store": "list the store, or remove what abandoned attempts left in it",
}
_SCORING = ("predict", "explain")
_ON_A_MODEL = ("evaluate", "promote", "export", *_SCORING)
_UNTRACKED = (*_SCORING, "store")
_REFUSED = 3
# Read at import by the libraries, here and in the processes of an embedded Ray.
_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error", "TOKENIZERS_PARALLELISM": "false"}


def _days(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError(text)
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("memeray", description="Train small detectors of hateful memes on Ray.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        if name in _ON_A_MODEL:
            command.add_argument(
                "--model",
                required=name != "promote",
                metavar="URI",
                help="a model's folder, models:/NAME/VERSION or models:/NAME@ALIAS",
            )
        if name in _SCORING:
            command.add_argument("--image", metavar="FILE", help="one post's picture")
            command.add_argument("--text", help="its caption")
            kinds = "a .csv, .jsonl or .parquet file, for --data" if name == "predict" else "an .html file"
            command.add_argument("--out", required=name == "explain", metavar="FILE", help=kinds)
        if name == "export":
            command.add_argument("--int8", action="store_true", help="with 8-bit products, for speed on CPUs")
        if name == "sweep":
            command.add_argument(
                "--space", metavar="NAME|FILE", default="paper", help="paper (the default), wide, tau or a YAML file"
            )
            command.add_argument(
                "--trials", type=int, metavar="N", help="beside the control (default: a whole grid, else 16)"
            )
        if name == "store":
            command.add_argument("--clean", action="store_true", help="remove old checkpoints and partial outputs")
            command.add_argument(
                "--days", type=_days, default=7, metavar="N", help="how long untouched counts as old (default: 7)"
            )
        command.add_argument("--data", metavar="URI", help="the dataset's table, folder or zip, or demo")
        command.add_argument(
            "--recipe",
            metavar="NAME|FILE",
            default=os.environ.get("MEMERAY_RECIPE"),
            help="paper, siglip, text, demo or a YAML file (default: $MEMERAY_RECIPE; paper with data, demo without)",
        )
        command.add_argument(
            "--store",
            metavar="URI",
            default=default_store(),
            help="a folder or s3:// address for artifacts (default: $MEMERAY_STORE, else ~/.memeray)",
        )
        command.add_argument("--json", action="store_true", help="print one JSON object instead of the summary")
        command.add_argument("settings", nargs="*", metavar="key=value", help="settings, such as distill.tau=0.8")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    # argparse takes only the first unbroken run of positional arguments.
    arguments, later = parser.parse_known_args(argv)
    if unknown := [argument for argument in later if argument.startswith("-")]:
        parser.error(f"unrecognised arguments: {' '.join(unknown)}")
    arguments.settings += later
    if arguments.command in _SCORING:
        _check_subject(parser, arguments)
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


def _check_subject(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    is_one_post = arguments.image is not None or arguments.text is not None
    if arguments.command == "explain" and (arguments.data or not is_one_post):
        parser.error("explain takes one post, as --image and --text")
    if arguments.command == "predict" and (is_one_post == bool(arguments.out) or (is_one_post and arguments.data)):
        parser.error("predict takes either one post, as --image and --text, or --data with --out")


def _run(arguments: argparse.Namespace) -> None:
    from memeray.config.loading import load_settings
    from memeray.config.spaces import count_trials, load_space

    settings = load_settings(arguments.recipe, arguments.data, arguments.settings)
    names_data = arguments.recipe or arguments.data or any(key.startswith("data.source=") for key in arguments.settings)
    if arguments.command in _ON_A_MODEL and not names_data:
        # The demo's data must not stand in unasked for the data that a real model is judged on.
        settings = load_settings("paper", None, [f"name={settings.name}", *arguments.settings])
    extras = {name: getattr(arguments, name) for name in ("model", "int8", "image", "text") if name in arguments}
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
    commands = import_module(f"memeray.stages.{'predict' if arguments.command in _SCORING else 'commands'}")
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
