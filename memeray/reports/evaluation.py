"""An evaluation's page, with the figures behind it."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import confusion_matrix, precision_recall_curve, roc_curve

from memeray.data.pictures import decode_picture
from memeray.data.rows import Meme
from memeray.data.slices import slices
from memeray.evaluation.metrics import describe, margins_in, outcomes, recall_at, reliability
from memeray.inference.saved import Description
from memeray.reports.plots import GUIDE, Plots
from memeray.reports.render import picture_uri, render

_MISTAKES_OF_EACH_KIND = 10
_THUMBNAIL_SIDE = 256


@dataclass(frozen=True)
class Subject:
    name: str
    model: str
    """Its fingerprint, which is also a tag of its registered versions."""
    description: Description
    data: str
    metrics: dict[str, dict[str, float]]


def worst_mistakes(scores: pd.DataFrame) -> pd.DataFrame:
    """The surest first. Of two classes, the false alarms and then the misses."""
    wrong = scores[scores["decision"] != scores["label"]]
    if margins_in(scores).ndim > 1:
        return wrong.nlargest(2 * _MISTAKES_OF_EACH_KIND, "probability")
    alarms, misses = (wrong[wrong["label"] == label] for label in (0, 1))
    return pd.concat(
        [alarms.nlargest(_MISTAKES_OF_EACH_KIND, "margin"), misses.nsmallest(_MISTAKES_OF_EACH_KIND, "margin")]
    )


def evaluation_files(
    subject: Subject, scores: pd.DataFrame, columns: pd.DataFrame, false_positive_rate: float, memes: list[Meme] | None
) -> dict[str, str]:
    """Contents by file name. `scores` are of one role; `memes`, if they are to be shown, those of `worst_mistakes`."""
    labels, ranks, classes = scores["label"].to_numpy(), margins_in(scores), subject.description.classes
    tables = {"reliability": reliability(outcomes(scores), scores["probability"].to_numpy())}
    figures: dict[str, Any] = {"model": subject.model, "data": subject.data, "role": scores["role"].iloc[0]}
    figures |= {"metrics": subject.metrics, "recall_at": None}
    if len(classes) > 2:
        figures["by_class"] = _by_class(scores, classes)
    else:
        tables["thresholds"] = _trade_off(scores)
    if len(classes) == len(set(labels)) == 2:
        tables["roc"] = _table(("false_positive_rate", "recall"), roc_curve(labels, ranks))
        tables["precision_recall"] = _table(("precision", "recall"), precision_recall_curve(labels, ranks))
        recall = recall_at(labels, ranks, false_positive_rate)
        figures["recall_at"] = {"false_positive_rate": false_positive_rate, "recall": recall}
    figures["slices"] = [
        {"column": name, "value": value} | describe(scores.iloc[own]) for name, value, own in slices(columns)
    ]
    figures["mistakes"] = worst_mistakes(scores)[["split", "id", "label", "decision", "probability"]].to_dict("records")

    shown = [
        {"picture": picture_uri(decode_picture(meme.image), _THUMBNAIL_SIDE), "text": meme.text} for meme in memes or []
    ]
    plots = _plots(tables, figures, subject.description.calibration.threshold)
    page = render("evaluation.html", subject=subject, plots=plots, memes=shown, **figures)
    # Only numbers go to CSV, so that nothing a user wrote can run in a spreadsheet.
    files = {f"{name}.csv": table.to_csv(index=False) for name, table in tables.items()}
    return files | {"report.html": page, "report.json": json.dumps(figures, indent=2)}


def _by_class(scores: pd.DataFrame, classes: tuple[str, ...]) -> list[dict[str, Any]]:
    """`called` counts a class's rows by the class that they were given."""
    counts = confusion_matrix(scores["label"], scores["decision"], labels=range(len(classes)))
    return [
        {
            "name": name,
            "rows": int(counts[own].sum()),
            "precision": counts[own, own] / counts[:, own].sum() if counts[:, own].any() else None,
            "recall": counts[own, own] / counts[own].sum() if counts[own].any() else None,
            "called": counts[own].tolist(),
        }
        for own, name in enumerate(classes)
    ]


def _table(names: tuple[str, str], curve: tuple[np.ndarray, ...]) -> pd.DataFrame:
    return pd.DataFrame(dict(zip(names, curve[:2], strict=True)))


def _trade_off(scores: pd.DataFrame) -> pd.DataFrame:
    """A ratio with nothing to count is left empty."""
    thresholds = np.arange(101) / 100
    by_class = (np.sort(scores.loc[scores["label"] == label, "probability"]) for label in (0, 1))
    false, true = (pd.Series(len(own) - np.searchsorted(own, thresholds)) for own in by_class)
    positives = scores["label"].sum()
    return pd.DataFrame(
        {
            "threshold": thresholds,
            "precision": true / (true + false),
            "recall": true / positives,
            "f1": 2 * true / (true + false + positives),
            "false_positive_rate": false / (len(scores) - positives),
        }
    )


def _plots(tables: dict[str, pd.DataFrame], figures: dict[str, Any], threshold: float) -> Plots:
    plots, metrics = Plots(), figures["metrics"][figures["role"]]
    if fixed := figures["recall_at"]:
        with plots.unit_square("ROC", "false-positive rate", "recall") as axes:
            axes.plot("false_positive_rate", "recall", data=tables["roc"], label=f"AUROC {metrics['auroc']:.3f}")
            axes.plot([0, 1], [0, 1], label="chance", **GUIDE)
            rate = fixed["false_positive_rate"]
            axes.plot(rate, fixed["recall"], "o", label=f"at {100 * rate:g}% false positives")
        with plots.unit_square("Precision and recall", "recall", "precision") as axes:
            axes.step("recall", "precision", data=tables["precision_recall"], where="post", label="model")
            axes.axhline(metrics["positives"] / metrics["rows"], label="chance", **GUIDE)
            axes.plot(metrics["recall"], metrics["precision"], "o", label="at its threshold")
    outcome = "right" if "by_class" in figures else "positive"
    with plots.unit_square("Reliability", "predicted probability", f"share that is {outcome}") as axes:
        bins = tables["reliability"]
        axes.plot([0, 1], [0, 1], label="calibrated", **GUIDE)
        sizes = 12 + 150 * bins["rows"] / bins["rows"].max()
        axes.scatter(bins["probability"], bins["frequency"], s=sizes, label="bins, sized by rows", clip_on=False)
    if "by_class" in figures:
        return plots
    with plots.unit_square("Threshold trade-off", "threshold", "") as axes:
        for name, label in {"precision": "precision", "recall": "recall", "f1": "F1"}.items():
            axes.plot("threshold", name, data=tables["thresholds"], label=label)
        axes.plot("threshold", "false_positive_rate", data=tables["thresholds"], label="false-positive rate")
        axes.axvline(threshold, label="its threshold", **GUIDE)
    return plots
