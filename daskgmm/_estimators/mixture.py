"""The Gaussian mixture by maximum likelihood."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from daskgmm._components.prior import Prior
from daskgmm._em.frozen import Frozen, FrozenMStep
from daskgmm._em.iterate import Iterate
from daskgmm._em.m_step import MStep
from daskgmm._em.online import Stream
from daskgmm._em.spec import FitResult, FitSpec, Start
from daskgmm._engine.errors import plain_errors
from daskgmm._engine.scan.table import Table
from daskgmm._estimators import attributes, freezing
from daskgmm._estimators.attributes import is_auto
from daskgmm._estimators.constraints import (
    AUTO,
    COUNT,
    COUNT_OR_ZERO,
    COVARIANCE_TYPE,
    POSITIVE,
    between,
)
from daskgmm._estimators.features import Declared, fitted_dtypes
from daskgmm._estimators.members import check_conversion
from daskgmm._estimators.mixture_base import MixtureEstimator
from daskgmm._estimators.saving import saved
from daskgmm._model import codec
from daskgmm._model.mixture import Mixture
from daskgmm._model.model import Model
from daskgmm._model.registry import ModelType
from daskgmm._starts.automatic import Automatic
from daskgmm._starts.classic import Given, Partial, first_noise
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.decimal_grids import flags_that_hold
from daskgmm._summaries.encodings import without_negatives
from daskgmm._summaries.ranges import find_ranges, widened
from daskgmm._summaries.summary import DataSummary, take_census
from daskgmm._summaries.survey import SAMPLE_ROWS
from daskgmm._types import Data, FloatArray, IntArray, checked

_INITS = "weights_init", "means_init", "precisions_init"


@saved
class GaussianMixture(MixtureEstimator):
    """A Gaussian mixture, fitted by EM in a few scans of NumPy, pandas or Dask data.

    With `accelerate=False`, a numeric `reg_covar` and the three `*_init`, it follows
    scikit-learn's iterates and stopping rule.

    Args:
        n_components: The number of components.
        covariance_type: "full", "tied", "diag" or "spherical"; one of mclust's 14 models, "EII" to
            "VVV"; or "factor" for wide data, where each covariance is ΛΛᵀ + a diagonal.
        n_factors: The columns q of each Λ, for "factor" alone. "auto" is √(d/3), rounded.
        noise: True adds a uniform background over the data's box, which takes scattered rows as
            cluster -1. A number is the box's volume.
        tol: Stop when an iteration gains less log-likelihood per row than this, or with
            `accelerate` when the sample predicts that less is left to gain. "auto" is a small share
            of the fit's own sampling noise, and polishes further only where that is cheap.
        reg_covar: "auto" follows each column's unit and resolution, and steadies components with
            few rows. A number is added to every variance, as in scikit-learn.
        max_iter: The most iterations over all rows.
        n_init: The number of starts, which share their scans. The best is kept.
        init_params: "auto", or scikit-learn's "kmeans", "k-means++", "random" or
            "random_from_data". Each works on a sample from all blocks.
        weights_init: The weights to start from, (k,).
        means_init: The means to start from, (k, d).
        precisions_init: The precisions to start from, shaped as `precisions_`.
        frozen: Parameters that the fit must not change: a dict from "weights", "means" or
            "covariances" to True or a list of components. They keep their `*_init` values, or their
            fitted ones under `warm_start` and `partial_fit`. BIC does not count them.
        random_state: Makes the fit and `sample` repeatable, on any scheduler.
        warm_start: Whether `fit` continues from the fitted model.
        verbose: "auto" shows a progress bar after 2 s in a terminal or notebook, 0 never, and 1
            always. 2 also prints a line every `verbose_interval` passes.
        verbose_interval: See `verbose`.
        accelerate: Whether to do most EM steps on a sample, and few on all rows.
        forgetting: The share of the earlier batches' weight that each `partial_fit` drops.
        columns: The names or positions of the features. None is all columns.
        categorical_features: "auto" takes text and the columns of a categorical type, and
            refuses text that reads as numbers, dates or IDs. "from_dtype" takes only the columns of
            a categorical type. Names, positions or a mask add others to those. None takes none.
        log_features: Non-negative columns to model on a log scale, with a probability of exactly
            0 in each component. "auto" takes those that are clearly right-skewed or often 0.
        missing: "raise", "skip" to leave incomplete rows out, or "marginalize" to use the values
            that they have.
        cache_size: Bytes (or text such as "2GB") of decoded blocks to keep between scans. "auto"
            is a quarter of the free memory, and 0 reads the data for every scan.
        prefix: Put before the names of `transform`'s columns.

    Attributes:
        weights_: (k,). Components are ordered by ascending mean, unless a start was given.
        means_: (k, d), for the d features that are no categories. A log feature has the mean of
            its logarithm.
        covariances_: (k, d, d), (d, d), (k, d) or (k,), by `covariance_type`. Not for "factor".
        precisions_: Their inverses.
        precisions_cholesky_: Upper triangular U with U Uᵀ = precision.
        loadings_: (k, d, q): Λ, for "factor". Any rotation of its columns is the same model.
        uniquenesses_: (k, d): the diagonal, for "factor".
        noise_weight_: With `noise`, the background's weight. It and `weights_` sum to 1.
        noise_box_: (2, d): with `noise`, the low and the high end of each feature.
        categories_: A dict from each categorical feature to its sorted levels, 1,000 at most.
        category_proba_: A dict from each of those to its (k, levels) probabilities.
        log_features_: The list of features on a log scale.
        zero_proba_: A dict from each of those to its (k,) probabilities of being 0.
        converged_: Whether `tol` was reached on all rows.
        n_iter_: Iterations over all rows.
        lower_bound_: The mean log-likelihood of all rows at the last iteration.
        lower_bounds_: The same for each iteration.
        n_passes_: Scans over all rows, the first survey included.
        weight_seen_: The total weight of the fitted rows: their number, without weights.
        n_features_in_: The number of features.
        feature_names_in_: The features' names, if they are strings.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **MixtureEstimator._parameter_constraints,
        "n_components": [COUNT],
        "covariance_type": [COVARIANCE_TYPE],
        "n_factors": [COUNT, AUTO],
        "noise": ["boolean", POSITIVE],
        "max_iter": [COUNT_OR_ZERO],
        "warm_start": ["boolean"],
        "verbose_interval": [COUNT],
        **{name: ["array-like", None] for name in _INITS},
        "frozen": [dict, None],
        "forgetting": [between(0, 1, "left")],
    }

    # What `partial_fit` continues from.
    _prior: Prior | None = None  # the automatic one, which the first batch has set
    _state: Any = None  # the statistics, as the codec keeps them
    _state_owner = 0  # a checksum of the parameters that the state belongs to

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        n_factors: int | str = "auto",
        noise: bool | float = False,
        tol: float | str = "auto",
        reg_covar: float | str = "auto",
        max_iter: int = 500,
        n_init: int = 1,
        init_params: str = "auto",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        frozen: Mapping[str, Any] | None = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int | str = "auto",
        verbose_interval: int = 10,
        accelerate: bool = True,
        forgetting: float = 0.0,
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
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.frozen = frozen
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.accelerate = accelerate
        self.forgetting = forgetting
        self.columns = columns
        self.categorical_features = categorical_features
        self.log_features = log_features
        self.missing = missing
        self.cache_size = cache_size
        self.prefix = prefix

    def partial_fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Update the model with one batch, by online EM. The first batch gets a whole `fit`.

        Rows that no component explains get one, if merging two others costs less than they gain.
        Other components keep their numbers. A later batch without rows changes nothing.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight)
        with self._all_or_nothing():
            mixture = self._continued("Call fit to begin again.")
            state = self._current_state(mixture)
            with self._open_for_scan(X, sample_weight, encoded=False) as table:
                if not self._encoding.is_plain:
                    state = self._learn_levels(table, state)
                    mixture = self._mixture()
                prior = self._prior or Prior(smooths_levels=True)
                if not isinstance(self.reg_covar, str):
                    prior = Prior.fixed(self.reg_covar)
                m_step = self._m_step(replace(mixture.model, prior=prior))
                stream = Stream(m_step, self.forgetting, None if self._frozen else self._new_start)
                found = stream.updated(table, mixture, self._weight_seen(), state)
            if found is not None:
                self._take_batch(*found)
                self.n_iter_, self.n_passes_ = 1, table.n_passes
        return self

    def bic(self, X: Data, sample_weight: Data = None) -> float:
        """-2 log L + p log n, for p parameters and a total weight of n. Lower is better."""
        return self._criterion("bic", X, sample_weight)

    def aic(self, X: Data, sample_weight: Data = None) -> float:
        """-2 log L + 2p."""
        return self._criterion("aic", X, sample_weight)

    def icl(self, X: Data, sample_weight: Data = None) -> float:
        """BIC - 2 Σ log(each row's highest probability): it favours clusters that stand apart."""
        return self._criterion("icl", X, sample_weight)

    def to_sklearn(self) -> Any:
        """The same fitted model as scikit-learn's class, which needs neither Dask nor daskgmm.

        It takes just the features, in the order of `feature_names_in_`, with no missing values.
        A "factor" model becomes the "full" one with the same covariances: k matrices of d × d.
        A model with noise has no equivalent.
        """
        import sklearn.mixture

        mixture = self._mixture()
        if hasattr(self, "loadings_"):
            check_conversion(mixture)
        return attributes.to_sklearn(self, sklearn.mixture.GaussianMixture(), mixture)

    @classmethod
    def from_sklearn(cls, model: Any) -> Self:
        """A fitted scikit-learn mixture as this class, with its parameters and predictions."""
        import sklearn.mixture

        fitted = attributes.attributes_from_sklearn(model, sklearn.mixture.GaussianMixture)
        new = cls(**copy.deepcopy(model.get_params()))
        new._assign(fitted | {"_fitted_type": model.covariance_type})
        return new

    @property
    def _model_type(self) -> ModelType:
        return ModelType(self.covariance_type, self.n_factors, self.noise)

    def _grid(self) -> list[tuple[int, ModelType]]:
        return [(self.n_components, self._model_type)]

    @property
    def _frozen(self) -> Frozen | None:
        return (
            None
            if self.frozen is None
            else freezing.checked_frozen(self.frozen, self.n_components, self._model_type)
        )

    def _m_step(self, model: Model) -> MStep:
        return MStep(model) if (frozen := self._frozen) is None else FrozenMStep(model, frozen)

    def _n_parameters(self) -> int:
        mixture, frozen = self._mixture(), self._frozen
        return mixture.n_parameters - (
            freezing.n_frozen_parameters(frozen, mixture.model) if frozen else 0
        )

    def _new_start(self, batch: DataSummary) -> Start:
        return Automatic(self.n_components, Partitioner(batch, 0, len(batch.drawn)))

    def _learn_levels(self, table: Table, state: Any) -> Any:
        """Survey a batch for new levels, encode it, and return the state with those levels."""
        if census := take_census(table, 0, SAMPLE_ROWS):
            if is_auto(self.log_features):
                census = {
                    label: without_negatives(own, self._encoding) for label, own in census.items()
                }
            later = Declared.as_in(self._encoding).encoding(table, census)
            with plain_errors():
                state = self._recode(self._encoding.extended(later, 1 - self.forgetting), state)
            if dtypes := self._schema.dtypes:
                self._set_schema(
                    replace(self._schema, dtypes=fitted_dtypes(dtypes, self._encoding))
                )
        table.encode(self._encoding, takes_negatives=is_auto(self.log_features))
        return state

    def _spec(self, summary: DataSummary, seed: int) -> FitSpec:
        k = self.n_components
        if (distinct := summary.count_distinct(k)) < k:
            raise ValueError(
                f"{summary.title}X has only {distinct} distinct row(s) (n_samples = "
                f"{summary.n_rows}), fewer than n_components = {k}. Use fewer components."
            )
        model = self._model_type.for_rows(summary, k, self.reg_covar)
        return self._single_spec(summary, seed, self._m_step(model), k)

    def _starts(self, k: int, partitioners: Sequence[Partitioner]) -> list[Start]:
        encoding = partitioners[0].summary.encoding
        weights, means, numeric = self._given(encoding.n_numeric)
        starts = super()._starts(k, partitioners)
        if weights is None and means is None and numeric is None:
            return starts
        if weights is None or means is None or numeric is None:
            pairs = zip(starts, partitioners, strict=True)
            return [Partial(*pair, weights, means, self.precisions_init) for pair in pairs]
        model = self._model_type.for_columns(encoding)
        return [Given(codec.with_numeric(model, weights, numeric, first_noise(k)))]

    def _given(self, d: int) -> tuple[FloatArray | None, FloatArray | None, Any]:
        """The checked weights and means that the user gave, and the Gaussians of any precisions."""
        k, component = self.n_components, self._model_type.component(d)
        weights = means = numeric = None
        if self.weights_init is not None:
            weights = checked(self.weights_init, "weights_init", (k,))
            if weights.min() < 0 or abs(weights.sum() - 1) > 1e-6:
                raise ValueError("weights_init should be in the range [0, 1], and sum to 1.")
        if self.means_init is not None:
            means = checked(self.means_init, "means_init", (k, d))
        if self.precisions_init is not None:
            centres = np.zeros((k, d)) if means is None else means
            numeric = component.codec.from_precisions(component, centres, self.precisions_init)
        return weights, means, numeric

    def _check_width(self, d: int) -> None:
        super()._check_width(d)
        self._given(d)
        if (frozen := self._frozen) and not self._continues():
            freezing.check_given(frozen, vars(self))

    def _parameters_for_at_most(self, most: int) -> dict[str, Any]:
        return super()._parameters_for_at_most(most) | dict.fromkeys([*_INITS, "frozen"])

    def _sample_rows(self) -> int:
        given = self._continues() or all(getattr(self, name) is not None for name in _INITS)
        textbook = given and not self.accelerate and self.reg_covar != "auto"
        textbook = textbook and self.log_features is None
        return 16 * self.n_components + 256 if textbook else super()._sample_rows()

    def _set_fitted(self, result: FitResult) -> None:
        given = {name.removesuffix("init"): getattr(self, name) for name in _INITS}
        earlier = dict(vars(self)) if self._continues() else given
        for name in attributes.BY_MODEL:
            self.__dict__.pop(name, None)
        self._set_parameters(attributes.fitted_attributes(result), earlier)
        self._remember(replace(result.mixture, model=result.m_step.model), result.statistics)

    def _take_batch(self, update: Iterate, batch: DataSummary) -> None:
        """Takes the attributes from one step of `partial_fit`."""
        ranges, flags = self._schema.ranges, self._flags_under(update.mixture)
        if ranges is not None:
            ranges = widened(
                ranges, find_ranges([batch.drawn.values], batch.columns, self._encoding)
            )
        self._set_schema(replace(self._schema, ranges=ranges, flags=flags))
        self._set_parameters(codec.to_attributes(update.mixture), vars(self))
        self._remember(update.mixture, update.statistics)
        self.weight_seen_ = update.statistics.total
        self.lower_bound_, self.lower_bounds_ = update.objective, [update.objective]

    def _set_parameters(self, fitted: dict[str, Any], earlier: Mapping[str, Any]) -> None:
        frozen = self._frozen
        self._assign(fitted | (freezing.with_kept_bits(frozen, fitted, earlier) if frozen else {}))

    def _remember(self, mixture: Mixture, statistics: Any) -> None:
        model = mixture.model
        self._fitted_type = model.settings["covariance_type"]
        self._prior = model.prior if model.prior.types else None
        self._state = None if statistics is None else codec.to_state(model, statistics)
        self._state_owner = codec.checksum(mixture)

    def _renumber(self, numbers: IntArray) -> None:
        mixture, order = self._mixture(), numbers.argsort()
        if (frozen := self._frozen) and any(
            (own != own[order]).any() for own in vars(frozen).values()
        ):
            raise ValueError(
                "align_to would give a frozen component another number, but `frozen` names it by "
                "its number. Set frozen=None first."
            )
        state, weights = self._current_state(mixture), np.asarray(self.weights_)[order]
        self._assign(codec.to_attributes(mixture[order]) | {"weights_": weights})
        if state is not None:
            self._state = codec.to_state(mixture.model, codec.from_state(mixture, state)[order])
            self._state_owner = codec.checksum(self._mixture())

    def _flags_under(self, mixture: Mixture) -> FloatArray | None:
        if (flags := self._schema.flags) is None:
            return None
        mean = mixture.weights @ mixture.means
        variance = mixture.weights @ (mixture.variances + (mixture.means - mean) ** 2)
        return flags_that_hold(flags, mean, variance)

    def _current_state(self, mixture: Mixture) -> Any:
        """None once the attributes have been set by hand, since they are the model."""
        return self._state if self._state_owner == codec.checksum(mixture) else None

    def _export_fields(self) -> dict[str, Any]:
        mixture, prior = self._mixture(), self._prior and self._prior.to_fields()
        online = {"scatter": self._current_state(mixture), "floor": prior}
        return super()._export_fields() | attributes.saved_fields(self, mixture) | online

    def _import_fields(self, fields: Mapping[str, Any]) -> None:
        super()._import_fields(fields)
        self._fitted_type, self._state = fields["covariance_type"], fields.get("scatter")
        if prior := fields.get("floor"):
            self._prior = Prior.from_fields(prior, self._encoding.n_numeric)
        self._state_owner = codec.checksum(self._mixture())
