"""A search over component counts and covariance types, in shared scans."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from daskgmm._components.gaussian.mclust import MCLUST_NAMES
from daskgmm._em.m_step import MStep
from daskgmm._em.selection import CRITERIA
from daskgmm._em.spec import Candidate, CandidateScore, FitResult, FitSpec
from daskgmm._engine.warning import warn
from daskgmm._estimators.attributes import is_auto
from daskgmm._estimators.constraints import (
    AUTO,
    COUNT,
    COVARIANCE_TYPE,
    POSITIVE,
    one_of,
)
from daskgmm._estimators.docstrings import with_parameters_of
from daskgmm._estimators.members import (
    MAX_VALUES,
    Member,
)
from daskgmm._estimators.mixture import GaussianMixture
from daskgmm._estimators.mixture_base import MixtureEstimator
from daskgmm._estimators.saving import saved
from daskgmm._model.mixture import Mixture
from daskgmm._model.model import Model
from daskgmm._model.registry import COVARIANCE_TYPES, ModelType
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import Data, IntArray

_NEAR_TIE = 0.02  # for each row: by how much the best criterion may differ between seeds
_DEAR_LEVELS = 0.2  # a clear cluster may gain no more log-likelihood per row than this


@saved
@with_parameters_of(GaussianMixture)
class GaussianMixtureSearch(MixtureEstimator):
    """Fits a grid of mixtures in the same scans, and predicts as the best.

    Weights count as rows, so their nonzero values must average at least 1. Large or fractional
    ones, such as a survey's, count in the criteria as the effective number of rows. The
    parameters that it shares with `GaussianMixture` hold for every candidate.

    Args:
        n_components: One count, or any sequence of them.
        covariance_type: One type, any sequence of them, or "all" for mclust's 14 models.
        n_factors: For the type "factor": "auto", one count, or any sequence of them.
        noise: False, True or a volume, or a sequence of them such as [False, True].
        criterion: "bic", "aic" or "icl". The lowest wins.

    Attributes:
        best_estimator_: The winner, a fitted `GaussianMixture`.
        best_params_: Its `n_components` and `covariance_type`, `n_factors` if it has any, and
            `noise` if any candidate has.
        results_: A pandas frame with one row a candidate, in the grid's order: `n_components`,
            `covariance_type`, `log_likelihood` (the total), `n_parameters`, `bic`, `aic`, `icl`,
            `converged`, and a `note` if it failed, collapsed, stopped early or is about as good as
            the best. A grid with "factor" adds `n_factors`, and one with noise `noise`.
        n_passes_: Scans over all rows, for all candidates together.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **MixtureEstimator._parameter_constraints,
        "n_components": [COUNT, "array-like", range],
        "covariance_type": [COVARIANCE_TYPE, one_of("all"), "array-like"],
        "n_factors": [COUNT, AUTO, "array-like", range],
        "noise": ["boolean", POSITIVE, "array-like"],
        "criterion": [one_of(*CRITERIA)],
        "max_iter": [COUNT],
    }
    _counts_weights = True

    best_estimator_: GaussianMixture
    best_params_: dict[str, Any]

    def __init__(
        self,
        n_components: Any = (1, 2, 3, 4, 5, 6, 7, 8, 9),
        *,
        covariance_type: Any = ("full", "tied", "diag", "spherical"),
        n_factors: Any = "auto",
        noise: Any = False,
        criterion: str = "bic",
        tol: float | str = "auto",
        reg_covar: float | str = "auto",
        max_iter: int = 500,
        n_init: int = 1,
        init_params: str = "auto",
        accelerate: bool = True,
        random_state: Any = None,
        verbose: int | str = "auto",
        columns: Any = None,
        categorical_features: Any = "auto",
        log_features: Any = None,
        missing: str = "raise",
        cache_size: int | str = "auto",
        prefix: str = "",
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.n_factors = n_factors
        self.noise = noise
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
        self.categorical_features = categorical_features
        self.log_features = log_features
        self.missing = missing
        self.cache_size = cache_size
        self.prefix = prefix

    def bic(self, X: Data, sample_weight: Data = None) -> float:
        """-2 log L + p log n, for p parameters and a total weight of n. Lower is better."""
        return self._criterion("bic", X, sample_weight)

    def aic(self, X: Data, sample_weight: Data = None) -> float:
        """-2 log L + 2p."""
        return self._criterion("aic", X, sample_weight)

    def icl(self, X: Data, sample_weight: Data = None) -> float:
        """BIC - 2 Σ log(each row's highest probability): it favours clusters that stand apart."""
        return self._criterion("icl", X, sample_weight)

    def _counts(self) -> list[int]:
        return _whole_numbers(self.n_components, "n_components")

    def _grid(self) -> list[tuple[int, ModelType]]:
        given = self.covariance_type
        if isinstance(given, str):
            given = list(MCLUST_NAMES) if given == "all" else [given]
        names = list(dict.fromkeys(given))
        if not names or not set(names) <= COVARIANCE_TYPES:
            raise ValueError(
                f"covariance_type must hold some of {list(COVARIANCE_TYPES)}, not {given!r}."
            )
        factors: list[Any] = ["auto"]
        if not is_auto(self.n_factors):
            factors = _whole_numbers(self.n_factors, "n_factors")
        kinds = [
            ModelType(name, q, noise)
            for noise in _noises(self.noise)
            for name in names
            for q in (factors if name == "factor" else ["auto"])
        ]
        return [(k, kind) for kind in kinds for k in self._counts()]

    def _parameters_for_at_most(self, most: int) -> dict[str, Any]:
        return {"n_components": [k for k in self._counts() if k <= most] or [most]}

    def _spec(self, summary: DataSummary, seed: int) -> FitSpec:
        partitioners, candidates = self._partitioners(summary, seed), []
        grid = self._grid_for(summary.encoding)
        for k, kind, model in grid:
            if not _obstacle(summary, k, model):
                m_step = MStep(kind.for_rows(summary, k, self.reg_covar))
                candidates += [Candidate(m_step, start) for start in self._starts(k, partitioners)]
        if not candidates:
            k, _, model = grid[0]
            raise ValueError(
                f"{summary.title}No candidate could be fitted; the first, with n_components = "
                f"{k}, failed: {_obstacle(summary, k, model)}. Use fewer components."
            )
        return replace(self._spec_of(summary, seed, candidates), criterion=self.criterion)

    def _set_fitted(self, result: FitResult) -> None:
        k, model = result.mixture.k, result.mixture.model
        grid = [(size, each) for size, _, each in self._grid_for(result.summary.encoding)]
        tried = {(size, each.name): each for size, each in [*grid, (k, model)]}
        rows = [_row(result, size, each) for (size, _), each in tried.items()]
        plain = {"noise": False} if any("noise" in row for row in rows) else {}
        self.results_ = pd.DataFrame(row | plain | row for row in rows)
        if self.criterion != "aic":  # which charges so little that it always has near ties
            _note_near_ties(self.results_, self.criterion, result.summary.evidence)
        self.best_params_ = plain | result.mixture.settings
        settings = self.get_params() | {"n_factors": "auto", "noise": False} | self.best_params_
        del settings["criterion"]
        self.best_estimator_ = Member(GaussianMixture(**settings)).fitted(result, self._schema)
        self.n_iter_, self.n_passes_ = len(result.lower_bounds), result.n_passes

    def _warn_of(self, result: FitResult) -> None:
        super()._warn_of(result)
        if (k := result.mixture.k) == max(self._counts()) > min(self._counts()):
            warn(
                f"{result.summary.title}The best n_components, {k}, is the largest that was tried. "
                "More may fit better: widen the range."
            )
        summary, n = result.summary, result.summary.counted_rows
        for feature, levels in summary.encoding.categories.items():
            if len(levels) * math.log(n) / 2 > _DEAR_LEVELS * n:
                warn(
                    f"{summary.title}Column {summary.encoding.names[feature]!r} has {len(levels)} "
                    f"levels on {n:,.0f} rows. Each component is charged for them all, "
                    "so the search may choose too few. Group the levels, or leave the column out."
                )

    def _mixture(self) -> Mixture:
        check_is_fitted(self)
        return Member(self.best_estimator_).mixture

    def _renumber(self, numbers: IntArray) -> None:
        self.best_estimator_._renumber(numbers)

    def _weight_seen(self) -> float:
        return self.best_estimator_.weight_seen_

    def _import_fields(self, fields: Mapping[str, Any]) -> None:
        super()._import_fields(fields)
        if self.best_estimator_.n_features_in_ != self.n_features_in_:
            raise ValueError("the best model has other features than the search")


def _note_near_ties(results: pd.DataFrame, criterion: str, n_rows: float) -> None:
    """Says which candidates another seed or another sample might have put first."""
    lags = results[criterion] - results[criterion].min()
    for place in results.index[(lags > 0) & (lags < _NEAR_TIE * n_rows)]:
        notes = results.at[place, "note"], f"about as good as the best: {lags[place]:.1f} behind"
        results.at[place, "note"] = "; ".join(filter(None, notes))


def _whole_numbers(given: Any, name: str) -> list[int]:
    counts = [given] if isinstance(given, Integral) else list(given)
    if not counts or not all(isinstance(k, Integral) and int(k) >= 1 for k in counts):
        raise ValueError(f"{name} must hold whole numbers of at least 1, not {given!r}.")
    return list(dict.fromkeys(map(int, counts)))


def _noises(given: Any) -> list[Any]:
    noises = [given] if isinstance(given, Real | np.bool_) else list(given)
    volumes = [each for each in noises if not isinstance(each, bool | np.bool_)]
    if not noises or not all(
        isinstance(each, Real) and 0 < float(each) < np.inf for each in volumes
    ):
        raise ValueError(f"noise must hold False, True or volumes above 0, not {given!r}.")
    return noises


def _obstacle(summary: DataSummary, k: int, model: Model) -> str:
    """Why a candidate cannot even be tried, if there is a reason."""
    if (distinct := summary.count_distinct(k)) < k:
        return f"only {distinct} distinct row(s) (n_samples = {summary.n_rows})"
    return "too large for memory" if model.cost(k).n_values > MAX_VALUES else ""


def _row(result: FitResult, k: int, model: Model) -> dict[str, Any]:
    score = result.scores.get((k, model.name))
    if score is None:
        cause = _obstacle(result.summary, k, model) or "a singular covariance"
        unknown = dict.fromkeys(("log_likelihood", *CRITERIA), np.nan)
        score = CandidateScore(np.inf, unknown, False, f"failed: {cause}")
    return {
        "n_components": k,
        **model.settings,
        "log_likelihood": score.figures["log_likelihood"],
        "n_parameters": model.n_parameters(k),
        **{name: score.figures[name] for name in CRITERIA},
        "converged": bool(score.converged),
        "note": score.note,
    }
