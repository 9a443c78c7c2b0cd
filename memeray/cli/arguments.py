"""The commands and their arguments."""

import argparse
import os
from collections.abc import Sequence

from memeray import __version__
from memeray.store import default_store

COMMANDS = {
    "run": "train, register and evaluate a student, with every stage that it needs",
    "ingest": "read a dataset into checked Parquet shards",
    "dapt": "adapt the backbone to the posts by masked language modelling",
    "teacher": "embed the memes and fit the teacher",
    "soft-labels": "write the teacher's logits, their JSON Lines export and the coverage table",
    "student": "train, calibrate and register a student, with every stage that it needs",
    "sweep": "search the student's settings, and test the best against no distillation",
    "ablate": "compare full fine-tuning, BitFit, DAPT and distillation over several seeds",
    "evaluate": "score a model on the validation and held-out rows, and write its report",
    "matrix": "score several models on one another's data, and on any other",
    "calibrate": "fit a model's probabilities and threshold to another platform's labels",
    "promote": "make a model the champion, if held-out rows show it to be better",
    "rollback": "make the previous champion the champion again",
    "export": "write a model as ONNX, checked against its source",
    "predict": "score one post, or every row of a dataset into a file",
    "explain": "write a page of the words and regions that moved one post's score",
    "store": "list the store, or remove what abandoned attempts left in it",
}
SCORING = ("predict", "explain")
ON_A_MODEL = ("evaluate", "matrix", "calibrate", "promote", "export", *SCORING)


def _days(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError(text)
    return float(text)


def share(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("memeray", description="Train small detectors of hateful memes on Ray.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        if name in ON_A_MODEL:
            command.add_argument(
                "--model",
                required=name != "promote",
                action="append" if name == "matrix" else "store",
                metavar="URI",
                help="a model's folder, models:/NAME/VERSION or models:/NAME@ALIAS",
            )
        if name in SCORING:
            command.add_argument("--image", metavar="FILE", help="one post's picture")
            command.add_argument("--text", help="its caption")
            kinds = "a .csv, .jsonl or .parquet file, for --data" if name == "predict" else "an .html file"
            command.add_argument("--out", required=name == "explain", metavar="FILE", help=kinds)
        if name == "matrix":
            command.add_argument(
                "--on", action="append", default=[], metavar="URI|FILE", help="more data, or a recipe that names some"
            )
        if name == "calibrate":
            aims = command.add_mutually_exclusive_group()
            aims.add_argument("--min-precision", type=share, metavar="P", help="the aim (default: the best F1)")
            aims.add_argument("--max-false-positive-rate", type=share, metavar="R", help="or this")
            command.add_argument("--name", help="to register it under (default: the model's, with -calibrated)")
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
            help="paper, siglip, small, text, demo or a YAML file (default: $MEMERAY_RECIPE; paper with data)",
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


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    # argparse takes only the first unbroken run of positional arguments.
    arguments, later = parser.parse_known_args(argv)
    if unknown := [argument for argument in later if argument.startswith("-")]:
        parser.error(f"unrecognised arguments: {' '.join(unknown)}")
    arguments.settings += later
    if arguments.command in SCORING:
        _check_subject(parser, arguments)
    return arguments


def _check_subject(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    is_one_post = arguments.image is not None or arguments.text is not None
    if arguments.command == "explain" and (arguments.data or not is_one_post):
        parser.error("explain takes one post, as --image and --text")
    if arguments.command == "predict" and (is_one_post == bool(arguments.out) or (is_one_post and arguments.data)):
        parser.error("predict takes either one post, as --image and --text, or --data with --out")
