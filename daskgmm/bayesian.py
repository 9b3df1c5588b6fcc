"""The Gaussian mixture by variational inference."""

from __future__ import annotations

import math
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from sklearn.utils._param_validation import Interval, StrOptions

from daskgmm._fit.rules import Rule
from daskgmm._fit.run import Run
from daskgmm._fit.subject import Subject
from daskgmm._fit.variational import Prior, Variational, default_priors
from daskgmm._model.covariance import STRUCTURES, Structure
from daskgmm._model.density import Density, Mixture
from daskgmm._single import SingleMixture, checked, checked_covariances
from daskgmm._types import FloatArray, IntArray

_POSITIVE = Interval(Real, 0, None, closed="neither")


class BayesianGaussianMixture(SingleMixture):
    """A Gaussian mixture by variational inference, which empties the components it does not need.

    It scores rows as scikit-learn's does. Weights count as rows, so their nonzero values must
    average at least 1. Parameters that are not listed here are `GaussianMixture`'s; `tol` is in
    nats a row, as there.

    Args:
        n_components: The most components to use.
        weight_concentration_prior_type: "dirichlet_process" or "dirichlet_distribution".
        weight_concentration_prior: Smaller values favour fewer components. None is 1/k.
        mean_precision_prior: How many rows the prior mean is worth. None is 1, or less where
            clusters lie very far apart for their width.
        mean_prior: (d,). None is the data's mean.
        degrees_of_freedom_prior: Of the Wishart prior, above d - 1. None is d.
        covariance_prior: (d, d), (d,) or a number, by `covariance_type`. None is the data's
            covariance, or its local scale where far rows inflate that.
        accelerate: Whether to converge on a sample first, and to merge surplus components there.

    Attributes:
        weight_concentration_: The weights' posterior: a pair of (k,) for the process, else (k,).
        mean_precision_: (k,).
        degrees_of_freedom_: (k,), or one number for tied covariances.
        lower_bound_: The evidence bound for all rows together, less scikit-learn's constants.
            The priors in use (`mean_prior_` and so on) and `GaussianMixture`'s attributes are
            there too.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SingleMixture._parameter_constraints,
        "weight_concentration_prior_type": [
            StrOptions({"dirichlet_process", "dirichlet_distribution"})
        ],
        "weight_concentration_prior": [None, _POSITIVE],
        "mean_precision_prior": [None, _POSITIVE],
        "mean_prior": [None, "array-like"],
        "degrees_of_freedom_prior": [None, _POSITIVE],
        "covariance_prior": [None, "array-like", _POSITIVE],
    }
    _counts_weights = True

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
        weight_concentration_prior_type: str = "dirichlet_process",
        weight_concentration_prior: float | None = None,
        mean_precision_prior: float | None = None,
        mean_prior: Any = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int | str = "auto",
        verbose_interval: int = 10,
        accelerate: bool = True,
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
        self.weight_concentration_prior_type = weight_concentration_prior_type
        self.weight_concentration_prior = weight_concentration_prior
        self.mean_precision_prior = mean_precision_prior
        self.mean_prior = mean_prior
        self.degrees_of_freedom_prior = degrees_of_freedom_prior
        self.covariance_prior = covariance_prior
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.accelerate = accelerate
        self.columns = columns
        self.missing = missing
        self.cache_size = cache_size
        self.prefix = prefix

    @classmethod
    def _sklearn_class(cls) -> Any:
        import sklearn.mixture

        return sklearn.mixture.BayesianGaussianMixture

    def _given(self, d: int) -> dict[str, Any]:
        """The checked fields of the `Prior` that the user gave."""
        structure = STRUCTURES[self.covariance_type]
        given: dict[str, Any] = {
            "concentration": self.weight_concentration_prior,
            "mean_precision": self.mean_precision_prior,
            "degrees_of_freedom": self.degrees_of_freedom_prior,
        }
        if (self.degrees_of_freedom_prior or d) <= d - 1:
            raise ValueError(f"degrees_of_freedom_prior should be greater than {d - 1}.")
        if self.mean_prior is not None:
            given["mean"] = checked(self.mean_prior, "mean_prior", (d,))
        if self.covariance_prior is not None:
            one = checked(self.covariance_prior, "covariance_prior", _prior_shape(structure, d))
            shape = structure.shape(1, d)
            given["covariance"] = checked_covariances(
                one.reshape(shape), "covariance_prior", structure, shape
            )
        return {name: value for name, value in given.items() if value is not None}

    def _rule(self, subject: Subject) -> Rule:
        k, structure = self.n_components, STRUCTURES[self.covariance_type]
        floor = subject.floor(structure, k, self.reg_covar)
        stick_breaking = self.weight_concentration_prior_type == "dirichlet_process"
        prior = default_priors(subject, structure, floor, k, stick_breaking)
        return Variational(structure, floor, replace(prior, **self._given(subject.d)))

    def _prior(self) -> Prior:
        structure, d = STRUCTURES[self._structure_name], len(self.mean_prior_)
        return Prior(
            isinstance(self.weight_concentration_, tuple),
            self.weight_concentration_prior_,
            self.mean_precision_prior_,
            self.mean_prior_,
            self.degrees_of_freedom_prior_,
            structure.internal(np.reshape(self.covariance_prior_, structure.shape(1, d))),
        )

    def _state(self) -> Mixture:
        sizes = np.maximum(self.mean_precision_ - self.mean_precision_prior_, 1e-300)
        return replace(self._mixture(), sizes=sizes)

    def _density(self) -> Density:
        return self._prior().density(self._state())

    def _occupied(self) -> IntArray:
        return np.flatnonzero(self._state().sizes > 0.5)

    def _objective(self) -> float:
        return -math.inf  # `lower_bound_` is taken after the M-step, so it does not compare

    def _adopt_run(self, run: Run) -> np.ndarray:
        assert isinstance(run.rule, Variational)
        order, prior, structure = super()._adopt_run(run), run.rule.prior, run.rule.structure
        sizes: FloatArray = run.mixture.sizes[order]
        concentrations, freedom = prior.concentrations(sizes), prior.freedom(structure, sizes)
        self.weights_ = prior.weights(sizes)
        self.weight_concentration_: Any = (
            tuple(concentrations) if prior.stick_breaking else concentrations
        )
        self.mean_precision_: FloatArray = prior.mean_precision + sizes
        self.degrees_of_freedom_ = float(freedom[0]) if structure.shared else freedom
        self.weight_concentration_prior_: float = prior.concentration
        self.mean_precision_prior_: float = prior.mean_precision
        self.mean_prior_: FloatArray = prior.mean
        self.degrees_of_freedom_prior_: float = prior.degrees_of_freedom
        self.covariance_prior_: Any = prior.covariance.reshape(
            _prior_shape(structure, len(prior.mean))
        )[()]
        return order

    def _check_state(self) -> None:
        super()._check_state()
        checked(self.mean_prior_, "mean_prior_", self.means_.shape[1:])
        checked(self.mean_precision_, "mean_precision_", self.weights_.shape)
        checked(self._density().constants, "the posterior", self.weights_.shape)


def _prior_shape(structure: Structure, d: int) -> tuple[int, ...]:
    return structure.shape(1, d)[not structure.shared :]
