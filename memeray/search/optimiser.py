"""Optuna's part. Each question gets a study made afresh from the trials, so a resumed sweep has nothing to restore."""

import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from memeray.config.spaces import Range, Space
from memeray.search.trials import Trial, Values

_RANDOM_TRIALS = 8
_FINISHED_BEFORE_STOPPING = 3
_PERCENT_KEPT = 33
_FEWEST_EPOCHS = 2
_FEWEST_FOR_IMPORTANCE = 4


def suggest(space: Space, searched: Sequence[Trial], seed: int) -> Values:
    own_seed = int(np.random.SeedSequence([seed, len(searched)]).generate_state(1)[0])
    with warnings.catch_warnings(action="ignore"):
        # A failure counts as the worst score, or the sampler would keep returning to where training diverges.
        worst = min((trial.val_auroc for trial in searched if trial.has_result), default=0.5)
        sampler = optuna.samplers.TPESampler(seed=own_seed, n_startup_trials=_RANDOM_TRIALS)
        study = _study([_scored(space, trial, worst) for trial in searched if trial.has_ended], sampler)
        values = study.ask(_distributions(space)).params
    return {key: _rounded(value, space[key]) for key, value in values.items()}


def grid_point(space: Space, number: int) -> Values:
    lists = [values for values in space.values() if isinstance(values, list)]
    return dict(zip(space, next(itertools.islice(itertools.product(*lists), number, None)), strict=True))


def should_stop(trial: Trial, others: Sequence[Trial]) -> bool:
    """Whether its best epoch so far is outside the best third of the finished trials' at that point."""
    if len(trial.history) < max(_FEWEST_EPOCHS, trial.course.least_epochs):
        return False
    finished = [other for other in others if other.state == "finished" and not other.same_as]
    study = _study([create_trial(value=other.val_auroc, intermediate_values=_best_so_far(other)) for other in finished])
    running = create_trial(state=TrialState.RUNNING, intermediate_values=_best_so_far(trial))
    return bool(optuna.pruners.PercentilePruner(_PERCENT_KEPT, _FINISHED_BEFORE_STOPPING).prune(study, running))


def importances(space: Space, searched: Sequence[Trial]) -> dict[str, float]:
    """fANOVA's, for validation AUROC, adding up to 1. Empty where there is too little to apportion."""
    # Optuna's fANOVA would weigh a log range as if it had been searched evenly.
    logs = {key: own for key, own in space.items() if isinstance(own, Range) and own.log}
    even = space | {key: Range(math.log(own.low), math.log(own.high)) for key, own in logs.items()}
    scored = [
        _scored(even, replace(trial, values=trial.values | {key: math.log(trial.values[key]) for key in logs}), 0)
        for trial in searched
        if trial.has_result
    ]
    if len(space) < 2 or len(scored) < _FEWEST_FOR_IMPORTANCE or len({trial.value for trial in scored}) < 2:
        return {}
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
        shares = optuna.importance.get_param_importances(_study(scored), evaluator=evaluator)
    return {key: float(share) for key, share in shares.items()}


def _study(trials: list[FrozenTrial], sampler: optuna.samplers.BaseSampler | None = None) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.add_trials(trials)
    return study


def _scored(space: Space, trial: Trial, otherwise: float) -> FrozenTrial:
    value = trial.val_auroc if trial.has_result else otherwise
    return create_trial(params=trial.values, distributions=_distributions(space), value=value)


def _best_so_far(trial: Trial) -> dict[int, float]:
    return dict(enumerate(itertools.accumulate((epoch["val_auroc"] for epoch in trial.history), max)))


def _distributions(space: Space) -> dict[str, BaseDistribution]:
    def distribution(values: list[Any] | Range) -> BaseDistribution:
        if isinstance(values, list):
            return CategoricalDistribution(values)
        if isinstance(values.low, int):
            return IntDistribution(values.low, int(values.high), log=values.log)
        return FloatDistribution(values.low, values.high, log=values.log)

    return {key: distribution(values) for key, values in space.items()}


def _rounded(value: Any, values: list[Any] | Range) -> Any:
    """Before it is tried, so that what a report shows is exactly what ran."""
    if isinstance(values, list) or isinstance(value, int):
        return value
    return min(max(float(f"{value:.3g}"), values.low), values.high)
