"""The Gaussian mixture by variational inference."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from daskgmm._components.gaussian.covariance import CovarianceStructure
from daskgmm._components.gaussian.mclust import SKLEARN_EQUIVALENTS
from daskgmm._components.gaussian.wishart import (
    CONJUGATE_TYPES,
    NormalWishart,
    checked_prior_covariance,
)
from daskgmm._em.spec import FitResult, FitSpec
from daskgmm._em.variational import Variational, WeightPrior, reordered_sticks
from daskgmm._estimators import attributes
from daskgmm._estimators.constraints import (
    COUNT,
    COUNT_OR_ZERO,
    POSITIVE,
    one_of,
)
from daskgmm._estimators.docstrings import with_parameters_of
from daskgmm._estimators.mixture import GaussianMixture
from daskgmm._estimators.mixture_base import MixtureEstimator
from daskgmm._estimators.saving import saved
from daskgmm._model import codec
from daskgmm._model.density import Density
from daskgmm._model.mixture import Mixture
from daskgmm._model.registry import ModelType
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray, IntArray, checked


@saved
@with_parameters_of(GaussianMixture)
class BayesianGaussianMixture(MixtureEstimator):
    """A Gaussian mixture by variational inference, which empties the components it does not need.

    It scores rows as scikit-learn's does. Weights count as rows, so their nonzero values must
    average at least 1; large ones are scaled down, since they are not that much evidence.
    It shares its other parameters with `GaussianMixture`.

    Args:
        n_components: The most components to use.
        covariance_type: "full", "tied", "diag" or "spherical", or mclust's names for them: "VVV",
            "EEE", "VVI" and "VII". The other types have no conjugate prior.
        weight_concentration_prior_type: "dirichlet_process" or "dirichlet_distribution".
        weight_concentration_prior: Smaller values favour fewer components. None is 1/k.
        mean_precision_prior: How many rows the prior mean is worth. None is 0.01, or less where
            clusters lie very far apart for their width.
        mean_prior: (d,). None is the data's mean.
        degrees_of_freedom_prior: Of the Wishart prior, above d - 1. None is d.
        covariance_prior: (d, d), (d,) or a number, by `covariance_type`. None is the data's
            covariance without far rows, divided by k (by k² for one column).
        accelerate: Whether to converge on a sample first, and to merge surplus components there.

    Attributes:
        weights_: (k,). The Dirichlet process numbers components from the heaviest on.
        weight_concentration_: The weights' posterior: a pair of (k,) for the process, else (k,).
        mean_precision_: (k,).
        degrees_of_freedom_: (k,), or one number for tied covariances.
        lower_bound_: The evidence bound for all rows together, less scikit-learn's constants.
            The priors in use (`mean_prior_` and so on) and `GaussianMixture`'s attributes are
            there too.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **MixtureEstimator._parameter_constraints,
        "n_components": [COUNT],
        "covariance_type": [one_of(*CONJUGATE_TYPES, *SKLEARN_EQUIVALENTS)],
        "max_iter": [COUNT_OR_ZERO],
        "warm_start": ["boolean"],
        "verbose_interval": [COUNT],
        "weight_concentration_prior_type": [one_of("dirichlet_process", "dirichlet_distribution")],
        "weight_concentration_prior": [None, POSITIVE],
        "mean_precision_prior": [None, POSITIVE],
        "mean_prior": [None, "array-like"],
        "degrees_of_freedom_prior": [None, POSITIVE],
        "covariance_prior": [None, "array-like", POSITIVE],
    }
    _counts_weights = True

    weight_concentration_: Any
    weight_concentration_prior_: float
    mean_precision_: FloatArray
    mean_precision_prior_: float
    mean_prior_: FloatArray
    degrees_of_freedom_prior_: float
    covariance_prior_: Any

    # The components in the order in which a Dirichlet process broke its stick, if `align_to` has
    # renumbered them since. Their expected weights depend on that order.
    _stick_order: IntArray | None = None

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | str = "auto",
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
        categorical_features: Any = "auto",
        log_features: Any = None,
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
        self.categorical_features = categorical_features
        self.log_features = log_features
        self.missing = missing
        self.cache_size = cache_size
        self.prefix = prefix

    def to_sklearn(self) -> Any:
        """The same fitted model as scikit-learn's class, which needs neither Dask nor daskgmm.

        It takes just the features, in the order of `feature_names_in_`, with no missing values.
        """
        import sklearn.mixture

        twin = attributes.to_sklearn(
            self, sklearn.mixture.BayesianGaussianMixture(), self._mixture()
        )
        if self._stick_order is not None:
            twin.weight_concentration_ = reordered_sticks(
                self.weight_concentration_, self._stick_order
            )
        return twin

    @classmethod
    def from_sklearn(cls, model: Any) -> Self:
        """A fitted scikit-learn mixture as this class, with its parameters and predictions."""
        import sklearn.mixture

        fitted = attributes.attributes_from_sklearn(model, sklearn.mixture.BayesianGaussianMixture)
        new = cls(**copy.deepcopy(model.get_params()))
        new._assign(fitted | {"_fitted_type": model.covariance_type})
        return new

    def _grid(self) -> list[tuple[int, ModelType]]:
        return [(self.n_components, ModelType(self.covariance_type))]

    def _spec(self, summary: DataSummary, seed: int) -> FitSpec:
        k, d = self.n_components, summary.encoding.n_numeric
        model = ModelType(self.covariance_type).for_rows(summary, k, self.reg_covar)
        structure = _structure(model.settings["covariance_type"])
        stick_breaking = self.weight_concentration_prior_type == "dirichlet_process"
        weight_prior = WeightPrior(stick_breaking, self.weight_concentration_prior or 1 / k)
        if self._continues():  # under other priors, its bound could not be compared with the last
            self._continued("Set warm_start=False to begin again.")
            default = NormalWishart.from_attributes(structure, vars(self), d)
        else:
            default = NormalWishart.default(structure, model.prior, summary.numeric, k)
        m_step = Variational(
            model, weight_prior, replace(default, **self._given(d)), k, summary.inflation
        )
        return self._single_spec(summary, seed, m_step, summary.count_distinct(k))

    def _given(self, d: int) -> dict[str, Any]:
        """The checked fields of the components' prior that the user gave."""
        given: dict[str, Any] = {
            "mean_precision": self.mean_precision_prior,
            "degrees_of_freedom": self.degrees_of_freedom_prior,
        }
        if (self.degrees_of_freedom_prior or d) <= d - 1:
            raise ValueError(f"degrees_of_freedom_prior should be greater than {d - 1}.")
        if self.mean_prior is not None:
            given["mean"] = checked(self.mean_prior, "mean_prior", (d,)).copy()
        if self.covariance_prior is not None:
            structure = _structure(self.covariance_type)
            given["covariance"] = checked_prior_covariance(structure, self.covariance_prior, d)
        return {name: value for name, value in given.items() if value is not None}

    def _check_width(self, d: int) -> None:
        super()._check_width(d)
        self._given(d)

    def _set_fitted(self, result: FitResult) -> None:
        assert isinstance(result.m_step, Variational)
        sizes, weight_prior = result.mixture.sizes, result.m_step.weight_prior
        self._assign(attributes.fitted_attributes(result))
        self._assign(result.m_step.component_prior.to_attributes(sizes))
        posterior = weight_prior.posterior(sizes)
        self.weight_concentration_ = tuple(posterior) if weight_prior.stick_breaking else posterior
        self.weight_concentration_prior_, self._stick_order = weight_prior.concentration, None
        self._fitted_type = result.mixture.model.name

    def _continued(self, cure: str) -> Mixture:
        return self._posterior(super()._continued(cure))

    def _posterior(self, mixture: Mixture) -> Mixture:
        """With the counts that the posterior holds in place of its expected weights."""
        precisions = checked(
            getattr(self, "mean_precision_", None), "mean_precision_", (mixture.k,)
        )
        return replace(mixture, sizes=np.maximum(precisions - self.mean_precision_prior_, 0))

    def _density(self) -> Density:
        posterior = self._posterior(self._mixture())
        model = posterior.model
        stick_breaking = isinstance(self.weight_concentration_, tuple)
        weight_prior = WeightPrior(stick_breaking, self.weight_concentration_prior_)
        prior = NormalWishart.from_attributes(
            posterior.numeric.structure, vars(self), model.n_numeric
        )
        order = np.arange(posterior.k) if self._stick_order is None else self._stick_order
        density = Variational(model, weight_prior, prior, posterior.k).density(posterior[order])
        return density.only(order.argsort())

    def _renumber(self, numbers: IntArray) -> None:
        order = numbers.argsort()
        moved = codec.to_attributes(self._mixture()[order])
        for name in "weights_", "mean_precision_", "degrees_of_freedom_", "weight_concentration_":
            if isinstance(value := getattr(self, name), tuple):
                moved[name] = tuple(part[order] for part in value)
                sticks = self._stick_order
                self._stick_order = numbers if sticks is None else numbers[sticks]
            elif np.ndim(value):
                moved[name] = np.asarray(value)[order]
        self._assign(moved)

    def _occupied(self) -> IntArray:
        return np.flatnonzero(self._posterior(self._mixture()).sizes > 0.5)

    def _export_fields(self) -> dict[str, Any]:
        own = attributes.saved_fields(self, self._mixture()) | {"stick_order": self._stick_order}
        return super()._export_fields() | own

    def _import_fields(self, fields: Mapping[str, Any]) -> None:
        super()._import_fields(fields)
        self._fitted_type, self._stick_order = fields["covariance_type"], fields.get("stick_order")
        if self._stick_order is not None and sorted(self._stick_order) != [
            *range(len(self.means_))
        ]:
            raise ValueError("stick_order is not an order of the components")
        checked(self._density().offsets, "the posterior", self.mean_precision_.shape)


def _structure(covariance_type: str) -> CovarianceStructure:
    structure = ModelType(covariance_type).structure
    assert structure is not None  # the constraint on `covariance_type` rules out factors
    return structure
