"""An outlier detector for isolated rows and for small anomalous groups."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar, Self

import pandas as pd
from sklearn.base import OutlierMixin
from sklearn.utils.validation import check_is_fitted

from daskgmm._anomaly.ensemble import MOST_COMPONENTS, Ensemble
from daskgmm._anomaly.fitting import Fit
from daskgmm._anomaly.recipes import AnomalousGroup, ByEnsemble, MarkedDensity, PlainDensity, Recipe
from daskgmm._anomaly.scores import Formula, OddsScore, Score, Verdict
from daskgmm._anomaly.thresholds import RULES, GroupProbability, Quantile, Scored, ThresholdRule
from daskgmm._em.spec import FitSpec
from daskgmm._encoding.encoding import Encoding
from daskgmm._engine.input.blocks import Decoder
from daskgmm._engine.input.encoder import Encoder
from daskgmm._engine.input.schema import Schema
from daskgmm._engine.output import outputs
from daskgmm._engine.output.outputs import Output
from daskgmm._engine.scan.table import Table
from daskgmm._engine.warning import warn
from daskgmm._estimators import questions
from daskgmm._estimators.composite import Composite, check_members, stack_summaries
from daskgmm._estimators.constraints import (
    COUNT,
    NOT_NEGATIVE,
    between,
    one_of,
)
from daskgmm._estimators.members import (
    Member,
    checked_summaries,
    warn_of_constants,
    warn_of_empty_rows,
)
from daskgmm._estimators.mixture_base import MixtureEstimator
from daskgmm._estimators.saving import saved
from daskgmm._questions.explaining import Explainer
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import BOOLEAN, FLOAT, INTEGER, NO_CLASS, BoolArray, Data, checked

_GROUP_WEIGHT = 0.2  # the default of `max_group_weight`
# With `novelty=True`, a level that the fit has seen is no more unusual than one with this share.
_NORMAL_SHARE = 0.1


@saved
class GMMOutlierDetector(OutlierMixin, Composite):
    """Flags rows that a Gaussian mixture finds unlikely, or puts in a light component.

    With no `n_components` and no `mixture`, the first two methods score by an ensemble of
    mixtures. With either, the score is that mixture's log density.

    Args:
        n_components: None is the template's, the ensemble, or for the method "component" as many
            as it takes to set a group apart.
        contamination: The share to flag, up to 0.5, in place of a `threshold` of 1 minus it.
        novelty: Whether the fitted rows are all normal. Small groups among them then count as
            normal too. Otherwise the ensemble marks those down, and a given mixture loses its
            components on a few far rows.
        method: "quantile" flags exactly the lowest-scoring `1 - threshold` of the fitted weight.
            On few rows the ensemble flags less of it, so that the share holds on new rows.
            "stddev" cuts `threshold` deviations below the mode of the fitted scores. "component"
            flags a row whose probability of the light components exceeds `threshold`.
        threshold: None is 0.99, 3 or 0.5, by method.
        max_group_weight: The lightest components that together hold at most this share are light.
            None is 0.2, but marks nothing down in the log density of one given mixture.
        covariance_type: None is the template's, or "full".
        mixture: A template: a `GaussianMixture`, `BayesianGaussianMixture` or
            `GaussianMixtureSearch`, which is cloned.
        random_state: None is the template's.
        verbose: Whether to show progress, as in `GaussianMixture`.
        columns: The features. None is all columns.
        categorical_features: As in `GaussianMixture`. The default is the template's.
        log_features: Columns to model on a log scale, or "auto". None is the template's. A negative
            value in such a column makes its row an outlier.
        missing: What to do with missing values: "raise", "skip" the row, or "marginalize".
        cache_size: The memory for keeping rows between scans, as in `GaussianMixture`.
        prefix: What the names of `transform`'s columns start with.

    Attributes:
        offset_: Rows that score below this are outliers.
        gmms_: The list of fitted mixtures.
        gmm_: The last of them: the only one, but for the ensemble.
        light_: For each mixture, a mask of its light components.
        n_passes_: Scans over all rows, those for the threshold included.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **Composite._parameter_constraints,
        "n_components": [COUNT, None],
        "contamination": [between(0, 0.5, "right"), None],
        "novelty": ["boolean"],
        "method": [one_of(*RULES)],
        "threshold": [NOT_NEGATIVE, None],
        "max_group_weight": [between(0, 1, "left"), None],
    }
    _default_components = 2

    gmms_: list[MixtureEstimator]
    light_: list[BoolArray]
    offset_: float
    _rule: ThresholdRule  # as fitted
    _formula: Formula

    def __init__(
        self,
        n_components: int | None = None,
        *,
        contamination: float | None = None,
        novelty: bool = False,
        method: str = "quantile",
        threshold: float | None = None,
        max_group_weight: float | None = None,
        covariance_type: str | None = None,
        mixture: MixtureEstimator | None = None,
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
        self.contamination = contamination
        self.novelty = novelty
        self.method = method
        self.threshold = threshold
        self.max_group_weight = max_group_weight
        self.covariance_type = covariance_type
        self.mixture = mixture
        self.random_state = random_state
        self.verbose = verbose
        self.columns = columns
        self.categorical_features = categorical_features
        self.log_features = log_features
        self.missing = missing
        self.cache_size = cache_size
        self.prefix = prefix

    @property
    def gmm_(self) -> MixtureEstimator:
        return self.gmms_[-1]

    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Fit the mixtures, and find the cut. Arguments are as in `GaussianMixture`."""
        with self._surveyed(X, sample_weight, unused=y) as (table, found, seed):
            (summary,) = checked_summaries(table, [self._largest_member()], [found[NO_CLASS]])
            warn_of_constants(summary)
            warn_of_empty_rows(summary)
            # A row that breaks an exact relation between columns is an outlier. But the tiny
            # variance that shows this would make the odds between components erratic.
            if self.method != GroupProbability.method:
                summary = dataclasses.replace(summary, strict=True)
            scoring = self._recipe().fit(table, summary, seed)
            self.gmms_ = self._fitted_members(scoring.fits)
            self._formula = scoring.formula
            self.light_ = list(self._formula.light)
            rule = RULES[self.method]
            if rule is GroupProbability and not self.light_[0].any():
                warn(
                    f"No component is light: each holds more than max_group_weight="
                    f"{self._group_weight} of the rows, so nothing is flagged. Raise it, use more "
                    'components, or look for isolated rows with method="quantile".'
                )
            scored = Scored(self._score(rule), table, summary)
            self._rule = rule.fit(scored)
            self.offset_ = self._rule.offset(self._threshold(rule), scored)
            if rule is Quantile:
                self.offset_ = scoring.adjust_cut(self.offset_, 1 - self._threshold(rule))
        return self

    def fit_predict(self, X: Data, y: Data = None, sample_weight: Data = None) -> Data:
        """Fit, then `predict` the same rows."""
        return self.fit(X, y, sample_weight).predict(X)

    def set_threshold(self, threshold: float, X: Data = None, sample_weight: Data = None) -> Self:
        """Move the cut, without fitting again.

        Args:
            threshold: The new one, for the fitted method. It replaces `contamination` too.
            X: The rows to take the exact quantile on, fitted or new. Other methods need none.
            sample_weight: Their weights. Those of the fit are not remembered.
        """
        check_is_fitted(self)
        with self._all_or_nothing(threshold=threshold, contamination=None):
            if not self._rule.needs_rows:
                self._set_offset(None)
            elif X is None:
                raise ValueError("The quantile is taken on rows: call set_threshold(threshold, X).")
            else:
                with self._open_for_scan(X, sample_weight) as table:
                    self._set_offset(table)
        return self

    def predict(self, X: Data) -> Data:
        """-1 for an outlier, else +1. A skipped row has 0 in an array, and <NA> in a Series."""
        X, decoder = self._match_features(X)
        output = Output({"prediction": INTEGER}, self._verdict().signs)
        return outputs.predict(X, decoder, output, skipped=0)

    def score_samples(self, X: Data) -> Data:
        """Each row's score: higher is more normal."""
        X, decoder = self._match_features(X)
        return outputs.predict(X, decoder, Output({"score": FLOAT}, self._verdict().scores))

    def decision_function(self, X: Data) -> Data:
        """`score_samples - offset_`: below 0 is an outlier."""
        X, decoder = self._match_features(X)
        return outputs.predict(X, decoder, Output({"decision": FLOAT}, self._verdict().margins))

    def explain(self, X: Data) -> Data:
        """Why each row is odd: `GaussianMixture.explain`, averaged over the detector's mixtures.

        A row that is ordinary in a light component is held against the heavy ones.
        """
        X, decoder = self._match_features(X)
        return questions.explain(X, decoder, self._schema, self._explainer())

    def summary(self) -> pd.DataFrame:
        """One row a component: its `mixture`, that one's summary, and whether it is `light`."""
        check_is_fitted(self)
        tables = (
            m.summary().assign(light=lambda t, mask=mask: t.index.isin(mask.nonzero()[0]))
            for m, mask in zip(self.gmms_, self.light_, strict=True)
        )
        return stack_summaries(dict(enumerate(tables)), "mixture")

    @property
    def _group_weight(self) -> float:
        return _GROUP_WEIGHT if self.max_group_weight is None else self.max_group_weight

    @property
    def _size_is_free(self) -> bool:
        return self.n_components is None and self.mixture is None

    @property
    def _by_ensemble(self) -> bool:
        return self._size_is_free and self.method != GroupProbability.method

    def _validate_params(self) -> None:
        super()._validate_params()
        if self.contamination is not None and self.threshold is not None:
            raise ValueError(
                "Give contamination or threshold, not both: contamination=0.01 is threshold=0.99."
            )
        if self.contamination is not None and self.method != Quantile.method:
            raise ValueError(
                f'method="{self.method}" flags no fixed share, so it takes a threshold and no '
                'contamination. Give that, or use method="quantile".'
            )
        seeks_groups = self.method == GroupProbability.method or self.max_group_weight is not None
        if self.novelty and seeks_groups:
            raise ValueError(
                'novelty=True says that the fitted rows are all normal, but method="component" and '
                "max_group_weight look for an anomalous group among them. Leave one out."
            )

    def _check_width(self, d: int) -> None:
        self._threshold(RULES[self.method])
        self._largest_member().check(d)

    def _adopt_encoding(self, encoding: Encoding) -> None:
        # A category that another one implies still counts, since a new row may contradict it.
        encoding = dataclasses.replace(encoding, implied=())
        self._set_encoding(encoding.with_least_share(_NORMAL_SHARE if self.novelty else 0.0))

    def _decoder(self, schema: Schema, encoder: Encoder) -> Decoder:
        return super()._decoder(schema, dataclasses.replace(encoder, takes_negatives=True))

    def _threshold(self, rule: type[ThresholdRule]) -> float:
        if self.contamination is None:
            return rule.checked(self.threshold)
        return 1 - self.contamination

    def _largest_member(self) -> Member:
        return self._member(n_components=MOST_COMPONENTS) if self._by_ensemble else self._member()

    def _recipe(self) -> Recipe:
        ensemble = Ensemble(self.covariance_type or "full", self._group_weight, self.novelty)
        if self._by_ensemble:
            return ByEnsemble(ensemble)
        if self.method == GroupProbability.method:
            return AnomalousGroup(self._spec, ensemble, self._size_is_free)
        if self.max_group_weight is not None:
            return MarkedDensity(self._spec, self._group_weight)
        return PlainDensity(self._spec, self.novelty)

    def _spec(self, summary: DataSummary, seed: int, **parameters: Any) -> FitSpec:
        return self._member(**parameters).spec(summary, seed)

    def _fitted_members(self, fits: Sequence[Fit]) -> list[MixtureEstimator]:
        if self._by_ensemble:  # its components on a few far rows are meant, and need no warning
            template = self._member().estimator
            members = [Member(copy.deepcopy(template)) for _ in fits]  # far quicker than `clone`
            for member, fit in zip(members, fits, strict=True):
                member.estimator._assign({**fit.parameters, "n_components": fit.result.mixture.k})
            return [m.fitted(f.result, self._schema) for m, f in zip(members, fits, strict=True)]
        (fit,) = fits
        member, result = self._member(**fit.parameters), fit.result
        member.warn_of(result)
        if not result.scores:  # a search keeps its range of sizes
            member = member.limited(result.mixture.k)
        return [member.fitted(result, self._schema)]

    def _score(self, rule: type[ThresholdRule]) -> Score:
        # A noise component is left out, since all far rows would get the same score from it.
        densities = [Member(gmm).density.foreground for gmm in self.gmms_]
        if rule is GroupProbability:
            return OddsScore(densities[0], self.light_[0])
        return dataclasses.replace(self._formula, light=self.light_).score(densities)

    def _set_offset(self, table: Table | None) -> None:
        rule = type(self._rule)
        self.offset_ = self._rule.offset(self._threshold(rule), Scored(self._score(rule), table))

    def _explainer(self) -> Explainer:
        densities = [Member(gmm).density.foreground for gmm in self.gmms_]
        return Explainer(self._encoding, densities, self.light_)

    def _verdict(self) -> Verdict:
        return Verdict(self._score(type(self._rule)), self.offset_, self._encoding)

    def _output(self, schema: Schema) -> Output:
        columns: dict[Hashable, Any] = {
            f"{self.prefix}is_outlier": BOOLEAN,
            f"{self.prefix}outlier_score": FLOAT,
        }
        return Output(columns, self._verdict().everything)

    def _export_fields(self) -> dict[str, Any]:
        own = {
            "method": self._rule.method,
            "leads": self._formula.leads,
            "views": list(self._formula.views) or None,
            "stray_level": self._formula.isolated_level,
        }
        return super()._export_fields() | own | asdict(self._rule)

    def _import_fields(self, fields: Mapping[str, Any]) -> None:
        super()._import_fields(fields)
        rule = RULES[fields["method"]]
        self._rule = rule(*(fields[each.name] for each in dataclasses.fields(rule)))
        views, stray_level = fields.get("views", []), fields.get("stray_level")
        self._formula = Formula(self.light_, fields["leads"], views, stray_level)
        check_members(self.gmms_, self.n_features_in_)
        checked(self.offset_, "offset_", ())
        for gmm, light, leads in zip(self.gmms_, self.light_, fields["leads"], strict=True):
            checked([light, leads], "light_ and leads", (2, Member(gmm).mixture.k))
        self._formula.check()
