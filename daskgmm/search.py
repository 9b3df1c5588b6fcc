"""A search over component counts and covariance types, in shared scans."""

from __future__ import annotations

from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.utils._param_validation import StrOptions

from daskgmm._estimator import COUNT, COVARIANCE_TYPE, warn
from daskgmm._fit.contest import CRITERIA, Contest, Result, count_parameters
from daskgmm._fit.loop import Race
from daskgmm._fit.rules import Rule
from daskgmm._fit.run import Run
from daskgmm._fit.subject import Subject
from daskgmm._mixtures import MAX_VALUES, MixtureEstimator
from daskgmm._model.covariance import STRUCTURES, Structure
from daskgmm.mixture import Criteria, GaussianMixture


class GaussianMixtureSearch(Criteria):
    """Fits a grid of mixtures in the same scans, and predicts as the best.

    Weights count as rows, so their nonzero values must average at least 1. Parameters that are
    not listed here are `GaussianMixture`'s, and hold for every candidate.

    Args:
        n_components: One count, or any sequence of them.
        covariance_type: One type, or any sequence of them.
        criterion: "bic", "aic" or "icl". The lowest wins, but what a candidate gains by
            collapsing onto a few rows does not count.

    Attributes:
        best_estimator_: The winner, a fitted `GaussianMixture`.
        best_params_: Its `n_components` and `covariance_type`.
        results_: A pandas frame with one row a candidate, in the grid's order: `n_components`,
            `covariance_type`, `log_likelihood` (the total), `n_parameters`, `bic`, `aic`, `icl`,
            `converged`, and a `note` if it failed, collapsed or stopped early.
        n_passes_: Scans over all rows, for all candidates together.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **MixtureEstimator._parameter_constraints,
        "n_components": [COUNT, "array-like", range],
        "covariance_type": [COVARIANCE_TYPE, "array-like"],
        "criterion": [StrOptions(set(CRITERIA))],
        "max_iter": [COUNT],
    }
    _counts_weights = True

    def __init__(
        self,
        n_components: Any = (1, 2, 3, 4, 5, 6, 7, 8, 9),
        *,
        covariance_type: Any = ("full", "tied", "diag", "spherical"),
        criterion: str = "bic",
        tol: float = 1e-6,
        reg_covar: float | str = "auto",
        max_iter: int = 500,
        n_init: int = 1,
        init_params: str = "auto",
        accelerate: bool = True,
        random_state: Any = None,
        verbose: int | str = "auto",
        columns: Any = None,
        missing: str = "raise",
        cache_size: int | str = "auto",
        prefix: str = "",
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.criterion = criterion
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.accelerate = accelerate
        self.random_state = random_state
        self.verbose = verbose
        self.columns = columns
        self.missing = missing
        self.cache_size = cache_size
        self.prefix = prefix

    def _fitted(self) -> GaussianMixture:
        return self.best_estimator_

    def _counts(self) -> list[int]:
        given = self.n_components
        counts = [given] if isinstance(given, Integral) else list(given)
        if not counts or not all(isinstance(k, Integral) and int(k) >= 1 for k in counts):
            raise ValueError(f"n_components must hold whole numbers of at least 1, not {given!r}.")
        return list(dict.fromkeys(map(int, counts)))

    def _grid(self) -> list[tuple[int, Structure]]:
        given = self.covariance_type
        names = list(dict.fromkeys([given] if isinstance(given, str) else given))
        if not names or not STRUCTURES.keys() >= set(names):
            raise ValueError(
                f"covariance_type must hold some of {list(STRUCTURES)}, not {given!r}."
            )
        return [(k, STRUCTURES[name]) for name in names for k in self._counts()]

    def _limit_components(self, most: int) -> bool:
        lacking = min(self._counts()) > most
        self.n_components = [k for k in self._counts() if k <= most] or [most]
        return lacking

    def _obstacle(self, subject: Subject, k: int, structure: Structure) -> str:
        if (distinct := subject.count_distinct(k)) < k:
            return f"only {distinct} distinct row(s) (n_samples = {subject.n_rows})"
        return "too large for memory" if structure.n_values(k, subject.d) > MAX_VALUES else ""

    def _race(self, subject: Subject, seed: int) -> Race:
        pads, runs = self._pads(subject, seed), []
        for k, structure in self._grid():
            if not self._obstacle(subject, k, structure):
                rule = Rule(structure, subject.floor(structure, k, self.reg_covar))
                settings = self.tol, self.max_iter, self.accelerate
                runs += [Run(rule, self._start(k), pad, *settings) for pad in pads]
        return Contest(subject, runs, self.criterion)

    def _adopt(self, race: Race) -> None:
        assert isinstance(race, Contest)
        rows = [self._result(race, k, structure) for k, structure in self._grid()]
        winner = race.winner
        if winner is None:
            raise ValueError(
                f"{race.subject.title}No candidate could be fitted; the first, with n_components = "
                f"{rows[0]['n_components']}, {rows[0]['note']}. Use fewer components."
            )
        self.results_ = pd.DataFrame(rows)
        k = winner.start.k
        self.best_params_: dict[str, Any] = {
            "n_components": k,
            "covariance_type": winner.rule.structure.name,
        }
        settings = self.get_params() | self.best_params_
        del settings["criterion"]
        self.best_estimator_: GaussianMixture = GaussianMixture(**settings)
        self.best_estimator_._set_schema(self._schema)
        self.best_estimator_.n_passes_ = self.n_passes_
        self.best_estimator_._adopt(Race(race.subject, [winner]))
        self.n_iter_ = self.best_estimator_.n_iter_
        if k == max(self._counts()) > min(self._counts()):
            warn(
                f"{race.subject.title}The best n_components, {k}, is the largest that was tried. "
                "More may fit better: widen the range."
            )

    def _result(self, race: Contest, k: int, structure: Structure) -> dict[str, Any]:
        result = race.results.get((k, structure))
        if result is None:
            cause = self._obstacle(race.subject, k, structure) or "a singular covariance"
            unknown = dict.fromkeys(("log_likelihood", *CRITERIA), np.nan)
            result = Result(np.inf, unknown, False, f"failed: {cause}")
        return {
            "n_components": k,
            "covariance_type": structure.name,
            "log_likelihood": result.figures["log_likelihood"],
            "n_parameters": count_parameters(structure, k, race.subject.d),
            **{name: result.figures[name] for name in CRITERIA},
            "converged": bool(result.converged),
            "note": result.note,
        }

    def _check_state(self) -> None:
        self.best_estimator_._check_state()
        if self.best_estimator_._schema != self._schema:
            raise ValueError("the best model has other features than the search")
