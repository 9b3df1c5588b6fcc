"""One model for each group of rows."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from daskgmm._engine.errors import plain_errors
from daskgmm._engine.input.blocks import Column
from daskgmm._engine.input.keyed import KeyedDecoder, TallyDecoder
from daskgmm._engine.input.kinds import is_chunked, is_frame
from daskgmm._engine.input.schema import Schema, as_table, columns_of
from daskgmm._engine.input.source import beside
from daskgmm._engine.output import outputs
from daskgmm._engine.output.outputs import Output
from daskgmm._engine.scan.progress import Progress
from daskgmm._engine.scan.table import open_table
from daskgmm._engine.warning import warn
from daskgmm._estimators import questions
from daskgmm._estimators.base import Estimator
from daskgmm._estimators.constraints import AUTO, NOT_NEGATIVE
from daskgmm._estimators.describing import summary_table
from daskgmm._estimators.saving import saved
from daskgmm._estimators.wrapped import WRAPPABLE, Wrapped
from daskgmm._groups.em import Pooled
from daskgmm._groups.explaining import GroupedExplainer
from daskgmm._groups.fit import Census, fit_groups
from daskgmm._groups.model import NOTES, GroupedVerdict, GroupModels
from daskgmm._groups.ordinary import as_components
from daskgmm._groups.pooling import FIRST_STRENGTH
from daskgmm._summaries.queries import SumQuery, check_scored
from daskgmm._types import FLOAT, INTEGER, Data

# So many of the groups that could not be fitted are named in the warning.
_NAMED_GROUPS = 5


def _wraps(method: str) -> Any:
    """Offer a method only if the wrapped estimator has it."""
    return available_if(lambda self: hasattr(getattr(self, "global_", self.estimator), method))


@saved
class PerGroup(MetaEstimatorMixin, Estimator):
    """Fits one model for each group of rows, such as each customer, sensor or route.

    A small group leans on the model of all rows, so a group of one row works. A row whose key is
    new or missing gets that model itself. The rows of a group may lie in any partitions.

    Args:
        estimator: A `GaussianMixture`, `GaussianMixtureSearch` or `GMMOutlierDetector`, which is
            cloned. Its parameters choose the features and the policy for missing values. A detector
            fits one mixture in the place of its ensemble, of three components unless it says more.
        by: The column that holds each row's key, or a list of them: names, or an array's positions.
            They are no features. Keys match as the levels of a category do.
        pooling: The weight, in rows, of the model of all rows in each group's model. With any
            pooling, component j means the same in every group. "auto" chooses on held-out rows how
            much the weights, means and covariances are pooled, and whether each group is shifted
            as a whole first. 0 fits each group alone, and lets a search choose for each.

    Attributes:
        groups_: The sorted keys, as a pandas Index, or a MultiIndex for several columns.
        global_: The estimator, fitted to all rows.
        pooling_: The pooling that was used. For "auto", it is the least among the parts of a model.
        n_passes_: Scans over the rows, those of `global_` included.
        n_features_in_: The number of features.
        feature_names_in_: The features' names, if they are strings.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "estimator": [BaseEstimator],
        "by": "no_validation",
        "pooling": [NOT_NEGATIVE, AUTO],
    }

    global_: Any
    _by: Schema
    _models: GroupModels

    def __init__(self, estimator: Any, by: Any, *, pooling: float | str = "auto") -> None:
        self.estimator = estimator
        self.by = by
        self.pooling = pooling

    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Fit the model of all rows, and then each group's. Arguments are as in `GaussianMixture`.

        A group that cannot be fitted gets the model of all rows, and a note in `summary()`.
        """
        with self._all_or_nothing():
            X, whole, chosen = as_table(X), Wrapped(clone(self.estimator)), self.pooling == "auto"
            strength = FIRST_STRENGTH if chosen else float(self.pooling)
            whole.prepare(alone=not strength)
            weights, own = beside(X, sample_weight, "sample_weight"), whole.estimator
            self._by, features = self._split_columns(X, weights, y)
            own.columns = features.features
            d = sum(dtype.kind in "iuf" for dtype in features.dtypes_in(X))
            with open_table(X, TallyDecoder(self._by, "raise"), weights) as table:
                census = Census.take(table, self._by, whole.values_a_mixture(d, not strength))
            n_passes = table.n_passes + own.fit(X, sample_weight=sample_weight).n_passes_

            seed, fitter = own._seed(), whole.fitter(strength, int(census.n_rows.sum()))
            decoder = KeyedDecoder.of(own._match_features(X)[1], self._by)
            with open_table(X, decoder, weights, progress=Progress(own.verbose)) as table:
                fitter, models = fit_groups(
                    table,
                    census,
                    fitter,
                    seed,
                    in_memory=not is_chunked(X),
                    chooses_prior=chosen,
                    calibration=whole.calibration(fitter, census.n_rows, seed),
                )
            self.pooling_ = fitter.prior.weakest_pull if isinstance(fitter, Pooled) else 0.0
            self.global_, self.n_passes_ = own, n_passes + table.n_passes
            self._set_models(models.with_offset(own.offset_) if whole.is_detector else models)
            self._warn_of_failures()
        return self

    def fit_predict(self, X: Data, y: Data = None, sample_weight: Data = None) -> Data:
        """Fit, then `predict` the same rows."""
        return self.fit(X, y, sample_weight).predict(X)

    def predict(self, X: Data) -> Data:
        """Each row's likeliest component in its group. A detector's outliers are -1, others 1."""
        X, decoder = self._match_features(X)
        if self._whole.is_detector:
            output = Output({"prediction": INTEGER}, self._verdict().about_zero.signs)
            return outputs.predict(X, decoder, output, skipped=0)
        output = Output({"cluster": INTEGER}, self._models.density.labels)
        return outputs.predict(X, decoder, output, skipped=-1)

    @_wraps("predict_proba")
    def predict_proba(self, X: Data) -> Data:
        """The probability of each component in the row's group, and 0 for any that it lacks."""
        X, decoder = self._match_features(X)
        output = Output(dict.fromkeys(self._proba_names(), FLOAT), self._models.density.proba)
        return outputs.predict_matrix(X, decoder, output)

    def score_samples(self, X: Data) -> Data:
        """Each row's log density in its group, or a detector's score: higher is more normal."""
        X, decoder = self._match_features(X)
        if self._whole.is_detector:
            return outputs.predict(X, decoder, Output({"score": FLOAT}, self._verdict().scores))
        output = Output({"log_density": FLOAT}, self._models.density.log_density)
        return outputs.predict(X, decoder, output)

    @_wraps("score")
    def score(self, X: Data, y: Data = None, sample_weight: Data = None) -> float:
        """The mean log density of the rows in their groups, in one scan."""
        X, decoder = self._match_features(X)
        decoder = replace(decoder, reduce=self._models.density.totals)
        with open_table(X, decoder, beside(X, sample_weight, "sample_weight")) as table:
            total, weight = table.scan(SumQuery(_column_sums, 2))
        check_scored(weight)
        return float(total / weight)

    @_wraps("decision_function")
    def decision_function(self, X: Data) -> Data:
        """A detector's score less the threshold of the row's group: below 0 is an outlier."""
        X, decoder = self._match_features(X)
        output = Output({"decision": FLOAT}, self._verdict().about_zero.margins)
        return outputs.predict(X, decoder, output)

    def explain(self, X: Data) -> Data:
        """Why each row is odd: `GaussianMixture.explain`, with what its own group expects."""
        X, decoder = self._match_features(X)
        light = getattr(self.global_, "light_", ())
        explainer = GroupedExplainer(self._encoding, (), light, models=self._models)
        # The decoder's own columns include the keys, so the features must bring their names.
        named = self._schema if self._schema.named else decoder.features_decoder.schema
        names = Schema.plain(self.n_features_in_, named.labels())
        return questions.explain(X, decoder, replace(names, dtypes=self._schema.dtypes), explainer)

    def model_for(self, key: Any) -> Any:
        """One group's model, as a fitted estimator of its own. A search gives a `GaussianMixture`.

        Args:
            key: The group's value, or a tuple of them for several columns. One that the fit did not
                see gets the model of all rows.
        """
        check_is_fitted(self)
        with plain_errors():
            return self._whole.for_group(self._models, self._models.groups.position(key))

    def summary(self) -> pd.DataFrame:
        """One row for each group and component: the keys, `component`, and a mixture's summary.

        `weight` is the component's share of its group. A search without pooling adds each group's
        `n_components` and `covariance_type`, and a detector its threshold as `offset`. The `note`
        is empty unless the group's fit failed or stopped early.
        """
        check_is_fitted(self)
        models = self._models
        mixtures, k = models.mixtures[:-1], models.mixtures.k
        groups, components = np.divmod(np.arange(len(mixtures) * k), k)
        names = self._schema.labels()
        table = summary_table(as_components(mixtures, self._encoding), self._encoding, names, 1.0)
        table = table.reset_index().assign(component=components, weight=mixtures.weights.ravel())
        table["rows"] = table["weight"] * models.sizes[groups]
        settings = (
            pd.DataFrame(models.candidates).take(models.chosen[groups]).reset_index(drop=True)
        )
        if not self.pooling_ and hasattr(self._whole.template, "criterion"):
            table = table.join(settings)
        if models.offsets is not None:
            table["offset"] = models.offsets[groups]
        table["note"] = pd.Series(NOTES).array.take(models.outcomes[groups])
        table = pd.concat([self.groups_[groups].to_frame(index=False), table], axis=1)
        return table[components < settings["n_components"]].reset_index(drop=True)

    def __sklearn_tags__(self) -> Any:
        tags, own = BaseEstimator.__sklearn_tags__(self), get_tags(self.estimator)
        return replace(
            tags,
            estimator_type=own.estimator_type,
            input_tags=own.input_tags,
            transformer_tags=own.transformer_tags,
        )

    @property
    def cache_size(self) -> int | str:  # type: ignore[override]
        return self.estimator.cache_size

    @property
    def _whole(self) -> Wrapped:
        check_is_fitted(self)
        return Wrapped(self.global_)

    def _validate_params(self) -> None:
        if not isinstance(self.estimator, WRAPPABLE):
            raise ValueError(
                "estimator must be daskgmm's GaussianMixture, GaussianMixtureSearch or "
                f"GMMOutlierDetector, not {self.estimator!r}."
            )
        super()._validate_params()

    def _check_width(self, d: int) -> None:
        self.estimator._check_width(d)

    def _grid(self) -> list[Any]:
        return self.estimator._grid()

    def _split_columns(self, X: Data, weights: Data, y: Data) -> tuple[Schema, Schema]:
        """The columns of the keys, and those of the features."""
        names = list(self.by) if pd.api.types.is_list_like(self.by) else [self.by]
        if self.by is None or not names or len(set(names)) < len(names):
            raise ValueError(f"by must name a column of X, or several different ones: {self.by!r}.")
        by = Schema.of(X, names)
        reserved = [*by.features, *([weights.name] if isinstance(weights, Column) else [])]
        if is_frame(X) and np.isscalar(y):
            reserved.append(beside(X, y, "y").name)
        return by, Schema.of(X, self.estimator.columns, reserved)

    def _match_features(self, X: Data, without: int | None = None) -> tuple[Data, KeyedDecoder]:
        X, decoder = self._whole.estimator._match_features(X)
        by = self._by
        if not (by.named and is_frame(X)) and len(columns_of(X)) != len(by.columns):
            raise ValueError(
                f"X has {len(columns_of(X))} columns, but the fit had {len(by.columns)}. "
                "Pass them all, with the keys in their places."
            )
        return X, KeyedDecoder.of(decoder, by.match(X, "PerGroup"), self._models.groups.levels)

    def _set_models(self, models: GroupModels) -> None:
        self._models, self.groups_ = models, models.groups.index()
        self._set_schema(self.global_._schema)
        self._set_encoding(self.global_._encoding)

    def _warn_of_failures(self) -> None:
        if len(failed := self.groups_[self._models.failed]):
            warn(
                f"{len(failed):,} of {len(self.groups_):,} groups could not be fitted, such as "
                f"{failed[:_NAMED_GROUPS].tolist()}, so they get the model of all rows. The `note` "
                "in summary() says why."
                + ("" if self.pooling_ else ' With pooling="auto", a group needs only one row.')
            )

    def _verdict(self) -> GroupedVerdict:
        assert self._models.offsets is not None
        return GroupedVerdict(self._models.density, self._whole.alarm_score(), self._models.offsets)

    def _proba_names(self) -> list[str]:
        return [f"cluster_proba_{j}" for j in range(self._models.mixtures.k)]

    def _output(self, schema: Schema) -> Output:
        if self._whole.is_detector:
            return Output(
                self.global_._output(schema).columns, self._verdict().about_zero.everything
            )
        kinds = {
            "cluster": INTEGER,
            **dict.fromkeys(self._proba_names(), FLOAT),
            "log_density": FLOAT,
        }
        columns = {f"{self.global_.prefix}{name}": kind for name, kind in kinds.items()}
        return Output(columns, self._models.density.everything)

    def _export_fields(self) -> dict[str, Any]:
        return {"key_positions": self._by.positions, "models": self._models.to_fields()}

    def _import_fields(self, fields: Mapping[str, Any]) -> None:
        schema, encoding = self.global_._schema, self.global_._encoding
        self._by = Schema(schema.columns, fields["key_positions"], schema.named)
        self._set_models(GroupModels.from_fields(fields["models"], self._by.labels(), encoding))
        if Wrapped(self.global_).is_detector != (self._models.offsets is not None):
            raise ValueError("the thresholds do not belong to the estimator")


def _column_sums(_: Hashable, rows: Any) -> list[float]:
    return rows.values.sum(axis=0)
