"""An ablation's page, with the figures behind it."""

import json
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.ticker import MaxNLocator

from memeray.config.settings import Settings
from memeray.reports.plots import Plots
from memeray.reports.render import render
from memeray.search.ablation import Outcome
from memeray.search.arms import titles
from memeray.search.trials import loss_on_labels


@dataclass(frozen=True)
class Subject:
    settings: Settings
    data: str
    outcomes: dict[str, list[Outcome]]
    coverage: dict[str, dict[str, Any]] | None
    """By split and τ."""
    shared_seconds: dict[str, float]
    """By stage."""


def ablation_files(subject: Subject, result: dict[str, Any]) -> dict[str, str]:
    """Contents by file name. `result` has the `answer`, the `table` and the `gains`."""
    numbered = [
        ({"arm": arm, "seed": subject.settings.student_seed + number}, run)
        for arm, own in subject.outcomes.items()
        for number, run in enumerate(own)
    ]
    figures = result | {
        "runs": [name | {key: own.value for key, own in run.estimates.items()} | run.figures for name, run in numbered],
        "curves": [
            name | {"epoch": number} | epoch | {"supervised_loss": loss_on_labels(epoch)}
            for name, run in numbered
            for number, epoch in enumerate(run.training.get("history", ()), start=1)
        ],
        "coverage": [
            {"split": split, "tau": float(tau)} | entry
            for split, table in (subject.coverage or {}).items()
            for tau, entry in table.items()
        ],
    }
    tables = {name: pd.json_normalize(own, sep="_") for name, own in figures.items() if name != "answer" and own}
    figures["shared_seconds"] = subject.shared_seconds
    page = render(
        "ablation.html", subject=subject, titles=titles(subject.settings), plots=_plots(tables["curves"]), **figures
    )
    files = {f"{name}.csv": table.to_csv(index=False) for name, table in tables.items()}
    return files | {"report.html": page, "report.json": json.dumps(figures, indent=2)}


def _plots(curves: pd.DataFrame) -> Plots:
    plots = Plots()
    for title, metric, label in (
        ("Learning curves", "val_auroc", "validation AUROC"),
        ("Loss on labels", "supervised_loss", "training loss"),
    ):
        with plots.axes(title, "epoch", label) as axes:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            for arm, own in curves.groupby("arm", sort=False):
                by_epoch = own.groupby("epoch")[metric].agg(["mean", "min", "max"])
                axes.plot(by_epoch["mean"], marker=".", label=arm)
                axes.fill_between(by_epoch.index, by_epoch["min"], by_epoch["max"], alpha=0.15)
    return plots
