"""What the three mixture estimators share: how they are fitted, and what they can then do."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import (
    DensityMixin,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._em.selection import criteria
from daskgmm._em.spec import Candidate, FitResult, FitSpec, Start
from daskgmm._encoding.encoding import Encoding
from daskgmm._engine.input.schema import Schema, each_column
from daskgmm._engine.output.filling import fill_missing
from daskgmm._engine.warning import warn
from daskgmm._estimators import questions
from daskgmm._estimators.constraints import (
    AUTO,
    COUNT,
    NOT_NEGATIVE,
    one_of,
)
from daskgmm._estimators.describing import spoiling_columns, summary_table
from daskgmm._estimators.members import (
    Member,
    check_size,
    checked_summaries,
    fit_members,
    warn_of_constants,
    warn_of_empty_rows,
)
from daskgmm._estimators.sampling import GivenValues, Sampling, checked_given
from daskgmm._estimators.segmenting import SegmentingEstimator
from daskgmm._model import codec
from daskgmm._model.mixture import Mixture
from daskgmm._model.model import Model
from daskgmm._model.registry import ModelType
from daskgmm._questions.drawing import MixtureSampler, draw_missing, missing_means
from daskgmm._questions.explaining import Explainer
from daskgmm._questions.predicting import Predictor
from daskgmm._starts.automatic import Automatic
from daskgmm._starts.classic import Classic, Given
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.ranges import ranges_hold
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import NO_CLASS, Data, FloatArray


class MixtureEstimator(DensityMixin, SegmentingEstimator):
    """One mixture density. Fitting is `_spec` and `_set_fitted`, so that many can share scans."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SegmentingEstimator._parameter_constraints,
        "tol": [NOT_NEGATIVE, AUTO],
        "reg_covar": [NOT_NEGATIVE, AUTO],
        "n_init": [COUNT],
        "init_params": [one_of("auto", "kmeans", "k-means++", "random", "random_from_data")],
        "accelerate": ["boolean"],
    }
    _counts_weights = False  # whether the result depends on the weights' scale

    n_components: Any
    covariance_type: Any
    tol: float | str
    lower_bound_: float
    reg_covar: float | str
    max_iter: int
    n_init: int
    init_params: str
    accelerate: bool
    means_: FloatArray
    _fitted_type: str | None = None  # `covariance_type` may have been set since the fit

    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Fit the mixture in a few scans. If this fails, the estimator stays as it was.

        Args:
            X: A Dask or pandas frame, or a Dask or NumPy array.
            y: Ignored. A column that it names is no feature.
            sample_weight: How often each row counts: values, or the name of a column of X.
        """
        with self._surveyed(X, sample_weight, unused=y) as (table, found, seed):
            members = [Member(self)]
            (summary,) = checked_summaries(table, members, [found[NO_CLASS]])
            warn_of_constants(summary)
            warn_of_empty_rows(summary)
            (result,) = fit_members(table, members, [summary], seed)
            self._warn_of_skew(result)
            self._set_fitted(result)
        return self

    score = SegmentingEstimator.score  # scikit-learn's DensityMixin would hide it.

    def explain(self, X: Data) -> Data:
        """Why each row is odd, as a frame that is lazy for Dask input.

        For each feature, `<name>_expected` is its mean given the row's other features, and
        `<name>_surprise` says how much lower its log density is: z²/2 for one Gaussian, and
        NaN for a missing value. For a category, the likeliest level is expected. `reason` names
        the most surprising feature.
        """
        X, decoder = self._match_features(X)
        return questions.explain(X, decoder, self._schema, self._explainer())

    def predict_column(self, X: Data, column: Any, quantiles: Any = ()) -> Data:
        """One feature's distribution given the others, as a frame that is lazy for Dask input.

        Args:
            X: The rows. They need not have the column, and it is ignored if they do.
            column: The feature's name or position.
            quantiles: Probabilities between 0 and 1.

        Returns:
            `<name>_mean`, `<name>_sd`, and a column such as `<name>_q0.05` for each quantile.
            For a category: `<name>`, the likeliest level, and `<name>_proba_<level>` for each.
        """
        index = questions.feature_index(self._schema, column, "column")
        X, others = self._match_features(X, without=index)
        predictor = Predictor(
            self._density(), self._encoding, index, questions.checked_quantiles(quantiles)
        )
        return questions.predict_column(X, others, self._schema, predictor)

    def impute(self, X: Data, *, draw: bool = False, random_state: Any = None) -> Data:
        """X with each missing feature replaced by its mean given the row's other features.

        It is lazy for Dask input, works whatever `missing` is, and changes no other cell. A
        category gets its likeliest level. A numeric column that can hold missing values but not
        fractions, such as Int64, becomes Float64.

        Args:
            X: The rows.
            draw: Whether to draw each row's missing values at random, for multiple imputation.
            random_state: Seeds this call's draws. None is the model's.
        """
        X, decoder = self._match_features(X)
        fill = partial(missing_means, self._density(), self._encoding)
        if draw:
            seed = self._call_seed(random_state)
            fill = partial(draw_missing, self._density(), self._encoding, self._schema.flags, seed)
        return fill_missing(X, replace(decoder, missing="marginalize"), fill)

    def sample(
        self,
        n_samples: int = 1,
        chunks: Any = None,
        *,
        given: Any = None,
        as_frame: bool = False,
        random_state: Any = None,
    ) -> tuple[Data, Data]:
        """Draw rows of the features, in the fitted order, and their components (-1: noise).

        Args:
            n_samples: How many.
            chunks: Rows a chunk, for a lazy result in random order. Without it the result is in
                memory, grouped by component as in scikit-learn.
            given: A dict from feature to value. The others are drawn given these.
            as_frame: Whether to return a frame and a series. Its columns have the fitted names and
                types, are rounded as the fitted ones were, and stay within their fitted
                ranges unless `given` lies outside.
            random_state: Seeds this call. None is the model's, as in scikit-learn.
        """
        known = GivenValues.of(checked_given(given), self._schema, self._encoding)
        mixture, schema = self._mixture(), self._schema
        if schema.ranges is not None and not ranges_hold(
            schema.ranges, mixture.weights @ mixture.means, self._encoding
        ):
            schema = replace(schema, ranges=None)  # the means have been set by hand
        sampler = MixtureSampler(mixture, known.row, schema.flags if as_frame else None)
        sampling = Sampling(sampler, schema, self._encoding, known, self._call_seed(random_state))
        return sampling(n_samples, chunks, as_frame)

    def summary(self) -> pd.DataFrame:
        """One row a component: `weight`, `rows`, and `<name>_mean` and `<name>_sd` by feature.

        A log feature is in its own units, and adds `_zeros`, their share, and `_typical`, the
        median of its other values. A category has its commonest `_level`, and that one's `_share`.
        Noise comes last, as component -1.
        """
        check_is_fitted(self)
        names = self._schema.labels()
        return summary_table(self._mixture(), self._encoding, names, self._weight_seen())

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "means_") or super().__sklearn_is_fitted__()

    @abstractmethod
    def _spec(self, summary: DataSummary, seed: int) -> FitSpec:
        """What the parameters ask for, on these rows."""

    @abstractmethod
    def _set_fitted(self, result: FitResult) -> None:
        """Take the attributes from a result."""

    def _mixture(self) -> Mixture:
        """The model that the public attributes describe, whoever set them."""
        covariance_type = self._fitted_type or self.covariance_type
        return codec.from_attributes(vars(self), covariance_type, self._encoding)

    def _explainer(self) -> Explainer:
        return Explainer(self._encoding, [self._density()])

    def _weight_seen(self) -> float:
        return getattr(self, "weight_seen_", math.nan)

    @property
    def _schema(self) -> Schema:
        if self._fitted_schema is None and hasattr(self, "means_"):  # set by hand, or converted
            return Schema.plain(np.shape(self.means_)[-1], getattr(self, "feature_names_in_", None))
        return super()._schema

    def _parameters_for_at_most(self, most: int) -> dict[str, Any]:
        return {"n_components": most}

    def _check_width(self, d: int) -> None:
        for _, kind in self._grid():
            kind.check_width(d)
        check_size(Member(self).fewest_values(d))

    def _grid_for(self, encoding: Encoding) -> list[tuple[int, ModelType, Model]]:
        """The grid with its models for these columns. Types that give the same model count once."""
        grid = [(k, kind, kind.for_columns(encoding)) for k, kind in self._grid()]
        return list({(k, model.name): (k, kind, model) for k, kind, model in grid}.values())

    def _adopt_encoding(self, encoding: Encoding) -> None:
        if self._continues() and not encoding.is_plain:
            self._recode(encoding, None)
        self._set_encoding(encoding)

    def _recode(self, encoding: Encoding, state: Any) -> Any:
        """Gives the fitted model other levels, and returns `partial_fit`'s state with those."""
        attributes, state = codec.with_levels(self._mixture(), state, encoding)
        self._assign(attributes)
        self._set_encoding(encoding)
        return state

    def _starts(self, k: int, partitioners: Sequence[Partitioner]) -> list[Start]:
        """One for each restart."""
        if self.init_params == "auto":
            return [Automatic(k, each) for each in partitioners]
        return [Classic(k, each, self.init_params) for each in partitioners]

    def _partitioners(self, summary: DataSummary, seed: int) -> list[Partitioner]:
        size = max(Effort(model, k).batch_rows for k, _, model in self._grid_for(summary.encoding))
        return [Partitioner(summary, seed + restart, size) for restart in range(self.n_init)]

    def _single_spec(self, summary: DataSummary, seed: int, m_step: MStep, k: int) -> FitSpec:
        """Restarts with k components, or the fitted model's continuation."""
        if not self._continues():
            starts = self._starts(k, self._partitioners(summary, seed))
            return self._spec_of(summary, seed, [Candidate(m_step, start) for start in starts])
        start = Given(self._continued("Set warm_start=False to begin again."))
        spec = self._spec_of(summary, seed, [Candidate(m_step, start)])
        return replace(spec, previous_bound=float(np.squeeze(self.lower_bound_)))

    def _spec_of(self, summary: DataSummary, seed: int, candidates: list[Candidate]) -> FitSpec:
        tol = None if isinstance(self.tol, str) else self.tol
        return FitSpec(summary, candidates, seed, tol, self.max_iter, self.accelerate)

    def _continues(self) -> bool:
        return getattr(self, "warm_start", False) and hasattr(self, "converged_")

    def _continued(self, cure: str) -> Mixture:
        """The fitted mixture, if the parameters still describe it."""
        mixture = self._mixture()
        ((k, _, model),) = self._grid_for(self._encoding)
        wanted = {"n_components": k} | model.settings
        if "noise" in wanted:
            wanted["noise"] = True  # a fitted model has a box, however its volume was chosen
        if mixture.settings != wanted:
            raise ValueError(
                f"The fitted model has {mixture.k} {mixture.model.name} components, so it cannot "
                f"continue with n_components={k}, {model.name}. {cure}"
            )
        return mixture

    def _warn_of(self, result: FitResult) -> None:
        title = result.summary.title
        if not result.converged and self.max_iter > 0:
            warn(
                f"{title}The fit did not converge in max_iter={self.max_iter} iterations, so its "
                "clusters may still move. Raise max_iter or tol, or use fewer components.",
                ConvergenceWarning,
            )
        if defects := result.defects:
            warn(
                f"{title}In the fitted mixture, {'; '.join(defects[:5])}. Such a component is "
                "seldom a real cluster. Check for codes such as -999 and for repeated rows, or use "
                "fewer components or a simpler covariance_type."
            )

    def _warn_of_skew(self, result: FitResult) -> None:
        unsaid = self.log_features is None or isinstance(self.log_features, str)
        if unsaid and (names := spoiling_columns(result.mixture, result.summary)):
            warn(
                f"{each_column(names)} is skewed or often 0, so components went to its shape "
                f"instead of on clusters. Use a log scale, with log_features={names[:20]}, after "
                "subtracting any base that all values have. To keep the present scale, pass "
                "log_features=[]."
            )

    def _criterion(self, name: str, X: Data, sample_weight: Data) -> float:
        log_likelihood, entropy, weight = self._totals(X, sample_weight)
        return criteria(log_likelihood, entropy, self._n_parameters(), weight)[name]

    def _n_parameters(self) -> int:
        return self._mixture().n_parameters
