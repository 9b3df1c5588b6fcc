"""What the two mixtures of a given size share: scikit-learn's attributes, and conversion."""

from __future__ import annotations

import copy
import math
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils._param_validation import Interval
from sklearn.utils.validation import check_is_fitted

from daskgmm._engine.schema import Schema
from daskgmm._estimator import COUNT, COVARIANCE_TYPE, warn
from daskgmm._fit.loop import Race
from daskgmm._fit.rules import Rule
from daskgmm._fit.run import Run
from daskgmm._fit.start import Given
from daskgmm._fit.subject import Subject
from daskgmm._mixtures import MixtureEstimator
from daskgmm._model.covariance import STRUCTURES, DegenerateError, Structure
from daskgmm._model.density import Mixture
from daskgmm._types import FloatArray

SINGULAR = (
    'A component\'s covariance became singular. Use reg_covar="auto" or a larger one, or fewer '
    "components."
)


class SingleMixture(MixtureEstimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **MixtureEstimator._parameter_constraints,
        "n_components": [COUNT],
        "covariance_type": [COVARIANCE_TYPE],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        "warm_start": ["boolean"],
        "verbose_interval": [COUNT],
    }
    _ours_alone: ClassVar = ("n_passes_", "weight_seen_")

    warm_start: bool
    _structure_name: str  # as fitted: `covariance_type` may have been set since

    def to_sklearn(self) -> Any:
        """The same fitted model as scikit-learn's class, which needs neither Dask nor daskgmm.

        It takes just the features, in the order of `feature_names_in_`, with no missing values.
        """
        check_is_fitted(self)
        twin = self._sklearn_class()()
        own = self.get_params() | {"covariance_type": self._structure_name}
        shared = {name: own[name] for name in twin.get_params()}
        twin.set_params(**{name: v for name, v in shared.items() if not _is_auto(v)})
        twin.set_params(n_components=len(self.means_))
        fitted = {
            name: v for name, v in _fitted_attributes(self).items() if name not in self._ours_alone
        }
        vars(twin).update(fitted)
        return twin

    @classmethod
    def from_sklearn(cls, model: Any) -> Self:
        """A fitted scikit-learn mixture as this class, with its parameters and predictions."""
        if not isinstance(model, expected := cls._sklearn_class()):
            raise TypeError(f"Expected scikit-learn's {expected.__name__}, got {type(model)}.")
        check_is_fitted(model)
        new = cls(**copy.deepcopy(model.get_params()))
        for name, value in _fitted_attributes(model).items():
            single = isinstance(value, np.ndarray) and value.dtype == np.float32
            setattr(new, name, value.astype(float) if single else value)
        new._set_schema(
            Schema.plain(new.means_.shape[1], getattr(model, "feature_names_in_", None))
        )
        new._structure_name = model.covariance_type
        new.n_passes_, new.weight_seen_ = 0, math.nan
        return new

    @classmethod
    def _sklearn_class(cls) -> Any:
        raise NotImplementedError

    def _rule(self, subject: Subject) -> Rule:
        raise NotImplementedError

    def _given(self, d: int) -> Any:
        """The arrays that the user gave, checked against d features."""
        raise NotImplementedError

    def _check_size(self, d: int) -> None:
        super()._check_size(d)
        self._given(d)

    def _state(self) -> Mixture:
        """The fitted model as the rule sees it."""
        return self._mixture()

    def _mixture(self) -> Mixture:
        structure = STRUCTURES[self._structure_name]
        covariances, factors = map(
            structure.internal, (self.covariances_, self.precisions_cholesky_)
        )
        return Mixture(structure, self.weights_, self.means_, covariances, factors)

    def _grid(self) -> list[tuple[int, Structure]]:
        return [(self.n_components, STRUCTURES[self.covariance_type])]

    def _continues(self) -> bool:
        return self.warm_start and hasattr(self, "converged_")

    def _check_continuation(self, cure: str) -> None:
        fitted = len(self.means_), self._structure_name
        if fitted != (self.n_components, self.covariance_type):
            raise ValueError(
                f"The fitted model has {fitted[0]} {fitted[1]} components, so it cannot continue "
                f"with n_components={self.n_components}, {self.covariance_type}. {cure}"
            )

    def _race(self, subject: Subject, seed: int) -> Race:
        k = self.n_components
        if (distinct := subject.count_distinct(k)) < k:
            raise ValueError(
                f"{subject.title}X has only {distinct} distinct row(s) (n_samples = "
                f"{subject.n_rows}), fewer than n_components = {k}. Use fewer components."
            )
        rule, pads = self._rule(subject), self._pads(subject, seed)
        settings = self.tol, self.max_iter, self.accelerate
        if self._continues():
            self._check_continuation("Set warm_start=False to begin again.")
            start = Given(self._state())
            return Race(subject, [Run(rule, start, pads[0], *settings, self._objective())])
        pads = pads[:1] if self._start(k).certain else pads
        return Race(subject, [Run(rule, self._start(k), pad, *settings) for pad in pads])

    def _objective(self) -> float:
        """The last fit's objective per row, for a warm start to compare its first with."""
        return self.lower_bound_

    def _adopt(self, race: Race) -> None:
        run = race.winner
        if run is None:
            raise ValueError(race.subject.title + SINGULAR)
        self._adopt_run(run)
        title = race.subject.title
        if not run.converged and self.max_iter > 0:
            warn(
                f"{title}The fit did not converge in max_iter={self.max_iter} iterations. Raise "
                "max_iter or tol, or use fewer components.",
                ConvergenceWarning,
            )
        if run.rule.may_collapse and (notes := run.judge.notes(self._mixture())):
            warn(
                f"{title}In the fitted mixture, {'; '.join(notes[:5])}. Check for sentinel or "
                "repeated values, or use fewer components or a simpler covariance_type."
            )

    def _adopt_run(self, run: Run) -> np.ndarray:
        """Take a run's result, and return the order that its components got."""
        order = np.arange(len(run.mixture.sizes)) if run.start.given else run.mixture.ascending()
        self._set_mixture(run.mixture.reorder(order))
        self.weight_seen_ = float(run.pad.subject.weight)
        self.converged_, self.n_iter_ = bool(run.converged), len(run.lower_bounds)
        self.lower_bounds_ = list(run.lower_bounds)
        self.lower_bound_ = run.lower_bounds[-1] if run.lower_bounds else -math.inf
        return order

    def _set_mixture(self, mixture: Mixture) -> None:
        structure = mixture.structure
        shape = structure.shape(*mixture.means.shape)
        self._structure_name = structure.name
        self.weights_, self.means_ = mixture.weights, mixture.means
        self.covariances_ = mixture.covariances.reshape(shape)
        self.precisions_cholesky_ = mixture.factors.reshape(shape)
        self.precisions_ = structure.square(mixture.factors).reshape(shape)

    def _check_state(self) -> None:
        k, d = len(self.weights_), len(self._schema.positions)
        shape = STRUCTURES[self._structure_name].shape(k, d)
        checked(self.weights_, "weights_", (k,))
        checked(self.means_, "means_", (k, d))
        for name in "covariances_", "precisions_", "precisions_cholesky_":
            checked(getattr(self, name), name, shape)


def checked(given: Any, name: str, shape: tuple[int, ...]) -> FloatArray:
    array = np.array(given, dtype=float)
    if array.shape != shape:
        raise ValueError(f"{name} should have the shape {shape}, but has {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} should hold finite numbers.")
    return array


def checked_covariances(
    given: Any, name: str, structure: Structure, shape: tuple[int, ...]
) -> FloatArray:
    """Covariances or precisions in our layout, if they are symmetric and positive definite."""
    array = structure.internal(checked(given, name, shape))
    try:
        structure.factorize(array)
        scales = np.sqrt(structure.diagonal(array))
        if (
            structure.dense
            and (abs(array - array.mT) > 1e-6 * scales[:, None] * scales[..., None]).any()
        ):
            raise DegenerateError
    except DegenerateError:
        raise ValueError(f"{name} should be symmetric and positive-definite.") from None
    return array


def _fitted_attributes(model: Any) -> dict[str, Any]:
    return {n: copy.deepcopy(v) for n, v in vars(model).items() if n[-1] == "_" and n[0] != "_"}


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"
