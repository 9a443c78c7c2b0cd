"""A sweep's page, with the figures behind it."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from memeray.config.settings import Settings
from memeray.config.spaces import Range, Space
from memeray.evaluation.coverage import coverage_table
from memeray.evaluation.metrics import auroc
from memeray.inference.output import as_text
from memeray.reports.plots import GUIDE, Plots
from memeray.reports.render import render
from memeray.search.optimiser import importances
from memeray.search.trials import Trial, loss_on_labels

_TEMPERATURES = (0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 8.0)
_SCORE = "validation AUROC"


@dataclass(frozen=True)
class Findings:
    settings: Settings
    data: str
    space: Space
    trials: list[Trial]
    """The control first."""
    reruns: dict[str, list[Trial]]
    held_out_labels: np.ndarray
    teacher: tuple[np.ndarray, np.ndarray] | None
    """The training rows' labels, and the teacher's logits for them."""


def trial_entry(trial: Trial) -> dict[str, Any]:
    return {
        "name": trial.name,
        "settings": trial.values,
        "state": trial.state,
        "val_auroc": trial.val_auroc if trial.has_result else None,
        "epochs": len(trial.history),
        "gate_coverage": trial.course.coverage,
    } | {name: getattr(trial, name) for name in ("same_as", "error", "seconds", "ended_at")}


def sweep_files(findings: Findings, result: dict[str, Any]) -> dict[str, str]:
    """Contents by file name. `result` has the `answer`, the `command`, the `winner`'s name and the `trials`."""
    figures = result | {
        "importance": importances(findings.space, findings.trials[1:]),
        "reruns": _reruns(findings),
        "gate": _gate(findings),
    }
    curves = [
        {"name": trial.name, "epoch": number} | epoch
        for trial in findings.trials
        for number, epoch in enumerate(trial.history, start=1)
    ]
    tables = {
        "trials": pd.json_normalize(result["trials"]).rename(columns=lambda name: name.removeprefix("settings.")),
        "curves": pd.DataFrame(curves),
    } | {name: pd.DataFrame(figures[name]) for name in ("reruns", "gate") if figures[name]}
    files = {f"{name}.csv": table.map(as_text).to_csv(index=False) for name, table in tables.items()}
    page = render("sweep.html", findings=findings, plots=_plots(findings, figures), **figures)
    return files | {"report.html": page, "report.json": json.dumps(figures, indent=2)}


def _reruns(findings: Findings) -> list[dict[str, Any]]:
    """Arms that share their reruns appear once, under all their names."""
    arms: dict[str, list[str]] = {}
    for arm, reruns in findings.reruns.items():
        arms.setdefault(reruns[0].course.key, []).append(arm)
    return [
        {
            "arm": " = ".join(names),
            "seed": rerun.values["student.seed"],
            "val_auroc": rerun.val_auroc if rerun.has_result else None,
            "held_out_auroc": auroc(findings.held_out_labels, np.array(rerun.held_out)) if rerun.held_out else None,
            "error": rerun.error,
        }
        for names in arms.values()
        for rerun in findings.reruns[names[0]]
    ]


def _gate(findings: Findings) -> list[dict[str, Any]]:
    if findings.teacher is None:
        return []
    return [
        {"temperature": temperature} | entry
        for temperature in sorted({*_TEMPERATURES, findings.settings.distill.temperature})
        for entry in coverage_table(*findings.teacher, temperature)
    ]


def _plots(findings: Findings, figures: dict[str, Any]) -> Plots:
    plots = Plots()
    for title, metric, label in (("Learning curves", "val_auroc", _SCORE), ("Loss on labels", None, "training loss")):
        with plots.axes(title, "epoch", label) as axes:
            _draw_curves(axes, findings.trials, figures["winner"], metric)
    for key, values in findings.space.items():
        with plots.axes(f"Effect of {key}", key, _SCORE) as axes:
            _draw_effect(axes, key, values, findings.trials, figures["winner"])
    if shares := figures["importance"]:
        with plots.axes("Importance", "relative importance", "") as axes:
            axes.bar_label(axes.barh(list(shares)[::-1], list(shares.values())[::-1]), fmt=" %.2f")
    return plots


def _draw_curves(axes: Any, trials: list[Trial], winner: str, metric: str | None) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    labelled = set()
    for trial in (trial for trial in trials if trial.history and not trial.same_as):
        if trial.name == winner:
            label, style = f"winner ({winner})", {"color": "C1", "zorder": 4}
        elif trial is trials[0]:
            label, style = "control", {"color": "black", "linestyle": "--", "zorder": 3}
        else:
            label, style = "other trials", {"color": "C0", "alpha": 0.4, "linewidth": 1}
        curve = [epoch[metric] if metric else loss_on_labels(epoch) for epoch in trial.history]
        axes.plot(range(1, len(curve) + 1), curve, marker=".", label=None if label in labelled else label, **style)
        labelled.add(label)


def _draw_effect(axes: Any, key: str, values: list[Any] | Range, trials: list[Trial], winner: str) -> None:
    def place(trial: Trial) -> float:
        return trial.values[key] if isinstance(values, Range) else values.index(trial.values[key])

    if isinstance(values, list):
        axes.set_xticks(range(len(values)), [str(value)[-20:] for value in values], parse_math=False)
        axes.set_xlim(-0.5, len(values) - 0.5)
    elif values.log:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("{x:g}" if values.high / values.low <= 5 else "")
    elif isinstance(values.low, int):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    scored = [trial for trial in trials[1:] if trial.has_result]
    for label, style, own in (
        ("finished", {"color": "C0"}, [trial for trial in scored if trial.state == "finished"]),
        ("stopped", {"color": "C0", "marker": "x"}, [trial for trial in scored if trial.state == "stopped"]),
        ("winner", {"color": "C1"}, [trial for trial in scored if trial.name == winner]),
    ):
        if own:
            axes.scatter(list(map(place, own)), [trial.val_auroc for trial in own], label=label, zorder=3, **style)
    if trials[0].has_result:
        axes.axhline(trials[0].val_auroc, label="control", **GUIDE)
