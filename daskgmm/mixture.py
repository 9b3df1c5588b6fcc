"""The Gaussian mixture by maximum likelihood."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils._param_validation import Interval

from daskgmm._fit.contest import count_parameters, criteria
from daskgmm._fit.floor import Floor
from daskgmm._fit.rules import Rule, online_update
from daskgmm._fit.run import Run
from daskgmm._fit.start import Given, Partial, Start
from daskgmm._fit.subject import Subject
from daskgmm._mixtures import MixtureEstimator
from daskgmm._model.covariance import STRUCTURES, DegenerateError
from daskgmm._model.density import Density, Mixture
from daskgmm._model.moments import Moments
from daskgmm._model.queries import EStep, Questions, Selection
from daskgmm._single import SINGULAR, SingleMixture, checked, checked_covariances
from daskgmm._types import Data, FloatArray


class Criteria(MixtureEstimator):
    """Information criteria for a mixture by maximum likelihood. Lower is better."""

    def bic(self, X: Data, sample_weight: Data = None) -> float:
        """-2 log L + p log n, for p parameters and a total weight of n."""
        return self._criteria(X, sample_weight)["bic"]

    def aic(self, X: Data, sample_weight: Data = None) -> float:
        """-2 log L + 2p."""
        return self._criteria(X, sample_weight)["aic"]

    def icl(self, X: Data, sample_weight: Data = None) -> float:
        """BIC - 2 Σ log(each row's highest probability): it favours clusters that stand apart."""
        return self._criteria(X, sample_weight)["icl"]

    def _criteria(self, X: Data, sample_weight: Data) -> dict[str, float]:
        log_likelihood, doubt, weight = self._totals(X, sample_weight)
        return criteria(log_likelihood, doubt, self._n_parameters(), weight)

    def _n_parameters(self) -> int:
        mixture = self._mixture()
        return count_parameters(mixture.structure, *mixture.means.shape)


class GaussianMixture(Criteria, SingleMixture):
    """A Gaussian mixture, fitted by EM in a few scans of NumPy, pandas or Dask data.

    With `accelerate=False`, a numeric `reg_covar` and the three `*_init`, it follows
    scikit-learn's iterates and stopping rule.

    Args:
        n_components: The number of components.
        covariance_type: "full", "tied", "diag" or "spherical".
        tol: Stop when an iteration gains less than this, in nats a row, or with `accelerate`
            when the sample predicts that less is left to gain.
        reg_covar: "auto" is a floor that follows each column's unit and resolution. A number is
            added to every variance, as in scikit-learn.
        max_iter: The most iterations over all rows.
        n_init: The number of starts, which share their scans. The best is kept.
        init_params: "auto", or scikit-learn's "kmeans", "k-means++", "random" or
            "random_from_data". Each works on a sample from all blocks.
        weights_init: The weights to start from, (k,).
        means_init: The means to start from, (k, d).
        precisions_init: The precisions to start from, shaped as `precisions_`.
        random_state: Makes the fit and `sample` repeatable, on any scheduler.
        warm_start: Whether `fit` continues from the fitted model.
        verbose: "auto" shows a progress bar after 2 s in a terminal or notebook, 0 never, and 1
            always. 2 also prints a line every `verbose_interval` passes.
        verbose_interval: See `verbose`.
        accelerate: Whether to do most EM steps on a sample, and few on all rows.
        forgetting: The share of the earlier batches' weight that each `partial_fit` drops.
        columns: The names or positions of the features. None is all columns.
        missing: "raise", "skip" to leave incomplete rows out, or "marginalize" to use the values
            that they have.
        cache_size: Bytes (or text such as "2GB") of decoded blocks to keep between scans. "auto"
            is a quarter of the free memory, and 0 reads the data for every scan.
        prefix: Put before the names of `transform`'s columns.

    Attributes:
        weights_: (k,). Components are ordered by ascending mean, unless a start was given.
        means_: (k, d).
        covariances_: (k, d, d), (d, d), (k, d) or (k,), by `covariance_type`.
        precisions_: Their inverses.
        precisions_cholesky_: Upper triangular U with U Uᵀ = precision.
        converged_: Whether `tol` was reached on all rows.
        n_iter_: Iterations over all rows.
        lower_bound_: The mean log-likelihood of all rows at the last iteration.
        lower_bounds_: The same for each iteration.
        n_passes_: Scans over all rows, the first survey included.
        weight_seen_: The total weight of the fitted rows: their number, without weights.
        n_features_in_: d.
        feature_names_in_: The features' names, if they are strings.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SingleMixture._parameter_constraints,
        **{
            name: ["array-like", None] for name in ("weights_init", "means_init", "precisions_init")
        },
        "forgetting": [Interval(Real, 0, 1, closed="left")],
    }

    # What `partial_fit` continues from: the floor, and the scatter before the floor.
    _floor: Floor | None = None
    _scatter: FloatArray | None = None

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = 1e-6,
        reg_covar: float | str = "auto",
        max_iter: int = 500,
        n_init: int = 1,
        init_params: str = "auto",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int | str = "auto",
        verbose_interval: int = 10,
        accelerate: bool = True,
        forgetting: float = 0.0,
        columns: Any = None,
        missing: str = "raise",
        cache_size: int | str = "auto",
        prefix: str = "",
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.accelerate = accelerate
        self.forgetting = forgetting
        self.columns = columns
        self.missing = missing
        self.cache_size = cache_size
        self.prefix = prefix

    def partial_fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Update the model with one batch, by online EM. The first batch gets a whole `fit`.

        Batches should each be a fair sample: a stream that is sorted by cluster needs `fit`. A
        later batch without rows changes nothing.
        """
        if not hasattr(self, "converged_"):
            return self.fit(X, y, sample_weight)
        with self._draft() as draft:
            self._check_continuation("Call fit to begin again.")
            with self._scanning(X, sample_weight) as table:
                answers = table.scan(Questions([(Selection(), EStep(self._density()))]))
            if answers:
                draft._absorb(answers[0].totals.moments, answers[0].totals.log_likelihood)
        return self

    def _absorb(self, batch: Moments, log_likelihood: float) -> None:
        mixture, weight = self._mixture(), float(batch.weight.sum())
        # A model from scikit-learn has lost its row count, so it weighs as much as this batch.
        sizes = mixture.weights * (weight if math.isnan(self.weight_seen_) else self.weight_seen_)
        scatter = self._scatter
        if scatter is None:
            scatter = mixture.structure.scatter(mixture.covariances, sizes, self.n_features_in_)
        memory = Moments(mixture.structure, mixture.means, sizes, 0 * mixture.means, scatter)
        floor = self._floor or Floor.fixed(0.0, np.zeros(self.n_features_in_, bool))
        if not isinstance(self.reg_covar, str):
            floor = Floor.fixed(self.reg_covar, np.zeros(self.n_features_in_, bool))
        try:
            rule = Rule(mixture.structure, floor)
            rule, memory, mixture = online_update(rule, memory, batch, self.forgetting)
        except DegenerateError:
            raise ValueError(SINGULAR) from None
        self._set_mixture(mixture)
        self._floor, self._scatter = rule.floor, memory.second
        self.weight_seen_ = float(memory.weight.sum())
        self.lower_bound_ = log_likelihood / weight
        self.lower_bounds_, self.n_iter_, self.n_passes_ = [self.lower_bound_], 1, 1

    @classmethod
    def _sklearn_class(cls) -> Any:
        import sklearn.mixture

        return sklearn.mixture.GaussianMixture

    def _density(self) -> Density:
        return self._mixture().density

    def _rule(self, subject: Subject) -> Rule:
        structure = STRUCTURES[self.covariance_type]
        return Rule(structure, subject.floor(structure, self.n_components, self.reg_covar))

    def _inits(self) -> tuple[Any, Any, Any]:
        return self.weights_init, self.means_init, self.precisions_init

    def _limit_components(self, most: int) -> bool:
        if lacking := super()._limit_components(most):
            self.weights_init = self.means_init = self.precisions_init = None
        return lacking

    def _sample_rows(self) -> int:
        given = self._continues() or all(each is not None for each in self._inits())
        textbook = given and not self.accelerate and self.reg_covar != "auto"
        return 16 * self.n_components + 256 if textbook else super()._sample_rows()

    def _given(self, d: int) -> tuple[FloatArray | None, FloatArray | None, FloatArray | None]:
        """The checked weights, means and covariances that the user gave."""
        (weights, means, precisions), covariances = self._inits(), None
        k, structure = self.n_components, STRUCTURES[self.covariance_type]
        if weights is not None:
            weights = checked(weights, "weights_init", (k,))
            if weights.min() < 0 or abs(weights.sum() - 1) > 1e-6:
                raise ValueError("weights_init should be in the range [0, 1], and sum to 1.")
        if means is not None:
            means = checked(means, "means_init", (k, d))
        if precisions is not None:
            shape = structure.shape(k, d)
            precisions = checked_covariances(precisions, "precisions_init", structure, shape)
            covariances = structure.square(structure.factorize(precisions))
        return weights, means, covariances

    def _start(self, k: int) -> Start:
        weights, means, covariances = self._given(self.n_features_in_)
        if weights is None and means is None and covariances is None:
            return super()._start(k)
        if weights is None or means is None or covariances is None:
            return Partial(super()._start(k), weights, means, covariances)
        return Given(Mixture.of(STRUCTURES[self.covariance_type], weights, means, covariances))

    def _adopt_run(self, run: Run) -> np.ndarray:
        order = super()._adopt_run(run)
        self._floor = run.rule.floor
        self._scatter = (
            run.scanned.moments.centred().reorder(order).second if self.n_iter_ else None
        )
        return order

    def _keep(self, mixture: Mixture) -> None:
        """Become this mixture, which may have fewer components than the fitted one."""
        self._set_mixture(mixture.reorder(mixture.ascending()))
        self.n_components, self._scatter = len(mixture.sizes), None

    def _check_state(self) -> None:
        super()._check_state()
        mixture, d = self._mixture(), self.n_features_in_
        if self._scatter is not None:
            expected = mixture.structure.scatter(mixture.covariances, mixture.sizes, d)
            checked(self._scatter, "scatter", expected.shape)
        if self._floor is not None:
            checked(
                [self._floor.added, self._floor.collapsed, self._floor.constant], "floor", (3, d)
            )
            if self._floor.least is not None:
                checked(self._floor.least, "floor", (1, *mixture.covariances.shape[1:]))
