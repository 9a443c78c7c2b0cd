"""What the baseline scripts share. None of them imports memeray."""

import argparse
import json
from pathlib import Path

from PIL import Image


def start(**options):
    """The arguments, and the rows. `options` are further arguments, with their defaults."""
    parser = argparse.ArgumentParser()
    parser.add_argument("task", nargs="?")
    for name in ("--rows", "--images", "--out"):
        parser.add_argument(name, required=True, type=Path)
    parser.add_argument("--compile", action="store_true")
    for name, default in options.items():
        parser.add_argument(f"--{name}", default=default, type=type(default))
    arguments = parser.parse_args()
    arguments.out.mkdir()
    rows = list(map(json.loads, arguments.rows.read_bytes().splitlines()))
    return arguments, [row | {"file": arguments.images / row.get("image", "")} for row in rows]


def split(rows, *names):
    return [row for row in rows if row["split"] in names]


def picture(row):
    return Image.open(row["file"]).convert("RGB")


def quality(rows, logits):
    from sklearn.metrics import accuracy_score, roc_auc_score

    labels, margins = [row["label"] for row in rows], logits[:, 1] - logits[:, 0]
    return {"auroc": roc_auc_score(labels, margins), "accuracy": accuracy_score(labels, margins > 0)}


def report_held_out(measure):
    """The time between the two lines is not counted."""
    print(json.dumps({"scoring": True}), flush=True)
    print(json.dumps(measure()), flush=True)


def bitfit(model):
    from torch import nn

    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            parameter.requires_grad = isinstance(module, nn.LayerNorm) or name.endswith("bias")
    return model
