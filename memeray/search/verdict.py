"""What the reruns show on the held-out rows."""

from operator import sub
from typing import Any

import numpy as np

from memeray.evaluation.estimates import estimate_auroc, over_seeds
from memeray.search.trials import Trial

Gain = dict[str, Any]


def gain_over_seeds(labels: np.ndarray, pairs: list[tuple[np.ndarray, np.ndarray]]) -> Gain:
    """The mean gain in AUROC of each seed's first margins over its second, with a 95% interval."""
    new, old = ([estimate_auroc(labels, margins) for margins in arm] for arm in zip(*pairs, strict=True))
    gain = over_seeds(list(map(sub, new, old)))
    auroc, baseline = (float(np.mean([own.value for own in arm])) for arm in (new, old))
    return {"gain": gain.pop("mean")} | gain | {"auroc": auroc, "baseline": baseline, "seeds": len(pairs)}


def compare(labels: np.ndarray, reruns: list[Trial], baselines: list[Trial]) -> Gain | None:
    """None unless two seeds finished on both sides."""
    pairs = [
        (np.array(rerun.held_out), np.array(baseline.held_out))
        for rerun, baseline in zip(reruns, baselines, strict=True)
        if rerun.held_out and baseline.held_out
    ]
    return gain_over_seeds(labels, pairs) if len(pairs) > 1 else None


def verdict(labels: np.ndarray, trials: list[Trial], reruns: dict[str, list[Trial]]) -> dict[str, Any]:
    """From each of the schedule's arms, seed by seed."""
    courses = {arm: own[0].course.key for arm, own in reruns.items()}
    gains, sentences = {}, []
    if "distilled" in reruns:
        gains["distillation"] = compare(labels, reruns["distilled"], reruns["undistilled"])
        outcomes = ("Distillation helped", "Distillation did harm", "Distillation made no clear difference")
        sentences.append(_in_words(gains["distillation"], outcomes, "without it", len(labels)))
        if early := sum(own.has_result and own.distilled_auroc < own.val_auroc for own in reruns["distilled"]):
            sentences.append(f"In {early} of those reruns, the best epoch came before distillation began.")
    else:
        sentences.append("Distillation was not measured, as it acted in no trial that has a result.")
    pair = courses["winner"], courses["control"]
    if pair[0] == pair[1]:
        sentences.append("No trial beat the control on the validation rows, so the control is the winner.")
    elif pair != (courses.get("distilled"), courses.get("undistilled")):
        gains["winner"] = compare(labels, reruns["winner"], reruns["control"])
        outcomes = (
            "The winner beat the control",
            "The winner fell short of the control",
            "The winner is no clear gain",
        )
        sentences.append(_in_words(gains["winner"], outcomes, "for the control", len(labels)))
    if lost := sum(not trial.has_result for trial in trials[1:]):
        sentences.append(f"{lost} of the {len(trials) - 1} trials failed.")
    return {"answer": " ".join(sentences), "gains": gains}


def _in_words(gain: Gain | None, outcomes: tuple[str, str, str], baseline: str, rows: int) -> str:
    if gain is None:
        return f"Too many reruns failed to tell whether {outcomes[0].lower()}."
    outcome = outcomes[0] if gain["low"] > 0 else outcomes[1] if gain["high"] < 0 else outcomes[2]
    return (
        f"{outcome}: AUROC {gain['auroc']:.3f} against {gain['baseline']:.3f} {baseline}, a change of "
        f"{gain['gain']:+.3f} (95% interval {gain['low']:+.3f} to {gain['high']:+.3f}) on {rows:,} held-out memes "
        f"over {gain['seeds']} fresh seeds."
    )
