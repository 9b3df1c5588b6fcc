"""An outlier detector for stray rows and for small anomalous groups."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar, Self

import pandas as pd
from sklearn.base import (
    OutlierMixin,
)
from sklearn.utils.validation import check_is_fitted

from daskgmm._anomaly import ensemble
from daskgmm._anomaly.recipes import (
    AnomalousGroup,
    Ensemble,
    Markdown,
    MarkedDensity,
    PlainDensity,
    Recipe,
)
from daskgmm._anomaly.scores import OddsScore, Verdict
from daskgmm._anomaly.thresholds import RULES, GroupProbability, Score, ThresholdRule
from daskgmm._em.spec import FitResult
from daskgmm._engine import outputs
from daskgmm._engine.outputs import Output
from daskgmm._engine.schema import Schema
from daskgmm._engine.table import Table
from daskgmm._engine.warning import warn
from daskgmm._estimators.composite import Composite, check_members, stack_summaries
from daskgmm._estimators.constraints import (
    COUNT,
    NOT_NEGATIVE,
    between,
    one_of,
)
from daskgmm._estimators.members import (
    Member,
    prepare,
    warn_of_constants,
)
from daskgmm._estimators.mixture_base import MixtureEstimator
from daskgmm._estimators.saving import saved
from daskgmm._families.registry import family_named
from daskgmm._types import BOOLEAN, FLOAT, INTEGER, Data, FloatArray, checked

_GROUP_WEIGHT = 0.2


@saved
class GMMOutlierDetector(OutlierMixin, Composite):
    """Flags rows that a Gaussian mixture finds unlikely, or puts in a light component.

    With no `n_components` and no `mixture`, the first two methods score by an ensemble of
    mixtures, whose light components are marked down. With either, the score is that mixture's log
    density, without components on a few far rows. `columns`, `missing`, `cache_size`, `prefix` and
    `verbose` are as in `GaussianMixture`, and override the template's.

    Args:
        n_components: None is the template's, the ensemble, or 2 for the method "component".
        method: "quantile" flags exactly the lowest-scoring `1 - threshold` of the fitted weight.
            "stddev" cuts `threshold` deviations below the mode of the fitted scores. "component"
            flags a row whose probability of the light components exceeds `threshold`.
        threshold: None is 0.99, 3 or 0.5, by method.
        max_group_weight: The lightest components that together hold at most this share are light.
            None is 0.2, but marks nothing down in the log density of one given mixture.
        covariance_type: None is the template's, or "full".
        mixture: A template: a `GaussianMixture`, `BayesianGaussianMixture` or
            `GaussianMixtureSearch`, which is cloned.
        random_state: None is the template's.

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
        "method": [one_of(*RULES)],
        "threshold": [NOT_NEGATIVE, None],
        "max_group_weight": [between(0, 1, "left"), None],
    }
    _default_components = 2

    gmms_: list[MixtureEstimator]
    _rule: ThresholdRule  # as fitted
    _leads: Sequence[FloatArray]
    _stray_level: float | None

    def __init__(
        self,
        n_components: int | None = None,
        *,
        method: str = "quantile",
        threshold: float | None = None,
        max_group_weight: float | None = None,
        covariance_type: str | None = None,
        mixture: MixtureEstimator | None = None,
        random_state: Any = None,
        verbose: int | str = "auto",
        columns: Any = None,
        missing: str = "raise",
        cache_size: int | str = "auto",
        prefix: str = "",
    ) -> None:
        self.n_components = n_components
        self.method = method
        self.threshold = threshold
        self.max_group_weight = max_group_weight
        self.covariance_type = covariance_type
        self.mixture = mixture
        self.random_state = random_state
        self.verbose = verbose
        self.columns = columns
        self.missing = missing
        self.cache_size = cache_size
        self.prefix = prefix

    @property
    def gmm_(self) -> MixtureEstimator:
        return self.gmms_[-1]

    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Fit the mixtures, and find the cut. Arguments are as in `GaussianMixture`."""
        with self._surveyed(X, sample_weight, unused=y) as (table, found, seed):
            member = (
                self._ensemble_member(ensemble.COARSE[-1]) if self._by_ensemble else self._member()
            )
            (summary,) = prepare(table, [member], [found[None]])
            warn_of_constants(summary.names, summary.columns)
            results, markdown = self._recipe(member).fit(table, summary, seed)
            self.gmms_ = [self._fitted_member(member, result) for result in results]
            self.light_ = list(markdown.light)
            self._leads, self._stray_level = markdown.leads, markdown.stray_level
            rule = RULES[self.method]
            if rule is GroupProbability and not self.light_[0].any():
                warn(
                    f"No component is light: each holds more than max_group_weight="
                    f"{self._group_weight} of the rows, so nothing is flagged. Raise it, use more "
                    'components, or look for stray rows with method="quantile".'
                )
            self._rule = rule.fit(table, self._score(rule))
            self._set_offset(table)
        return self

    def fit_predict(self, X: Data, y: Data = None, sample_weight: Data = None) -> Data:
        """Fit, then `predict` the same rows."""
        return self.fit(X, y, sample_weight).predict(X)

    def set_threshold(self, threshold: float, X: Data = None, sample_weight: Data = None) -> Self:
        """Move the cut, without fitting again.

        Args:
            threshold: The new one, for the fitted method.
            X: The rows to take the quantile on, fitted or new. The other methods need none.
            sample_weight: Their weights. Those of the fit are not remembered.
        """
        check_is_fitted(self)
        with self._all_or_nothing(threshold=threshold):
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

    def summary(self) -> pd.DataFrame:
        """One row a component: its `mixture`, that one's summary, and whether it is `light`."""
        check_is_fitted(self)
        tables = (
            m.summary().assign(light=mask) for m, mask in zip(self.gmms_, self.light_, strict=True)
        )
        return stack_summaries(dict(enumerate(tables)), "mixture")

    @property
    def _group_weight(self) -> float:
        return _GROUP_WEIGHT if self.max_group_weight is None else self.max_group_weight

    @property
    def _by_ensemble(self) -> bool:
        return self.n_components is None and self.mixture is None and self.method != "component"

    def _check_width(self, d: int) -> None:
        RULES[self.method].checked(self.threshold)
        largest = self._ensemble_member(ensemble.FINE) if self._by_ensemble else self._member()
        largest.check(d)

    def _recipe(self, member: Member) -> Recipe:
        guide = Ensemble(family_named(self.covariance_type or "full"), self._group_weight)
        if self._by_ensemble:
            return guide
        if self.method == GroupProbability.method:
            return AnomalousGroup(member.spec, self._group_weight, guide)
        if self.max_group_weight is not None:
            return MarkedDensity(member.spec, self._group_weight)
        return PlainDensity(member.spec)

    def _ensemble_member(self, k: int) -> Member:
        return self._member(n_components=k, tol=ensemble.TOL)

    def _fitted_member(self, member: Member, result: FitResult) -> MixtureEstimator:
        k = result.mixture.k
        if self._by_ensemble:  # unwarned: a component on a few strays is expected
            return self._ensemble_member(k).fitted(result, self._schema)
        member.warn_of(result)
        return (member if result.scores else member.limited(k)).fitted(result, self._schema)

    def _score(self, rule: type[ThresholdRule]) -> Score:
        densities = [Member(gmm).density for gmm in self.gmms_]
        if rule is GroupProbability:
            return OddsScore(densities[0], self.light_[0])
        return Markdown(self.light_, self._leads, self._stray_level).score(densities)

    def _set_offset(self, table: Table | None) -> None:
        rule = self._rule
        self.offset_ = rule.offset(rule.checked(self.threshold), self._score(type(rule)), table)

    def _verdict(self) -> Verdict:
        return Verdict(self._score(type(self._rule)), self.offset_)

    def _output(self, schema: Schema) -> Output:
        columns: dict[Hashable, Any] = {
            f"{self.prefix}is_outlier": BOOLEAN,
            f"{self.prefix}outlier_score": FLOAT,
        }
        return Output(columns, self._verdict().everything)

    def _export_fields(self) -> dict[str, Any]:
        own = {"method": self._rule.method, "leads": self._leads, "stray_level": self._stray_level}
        return super()._export_fields() | own | asdict(self._rule)

    def _import_fields(self, fields: Mapping[str, Any]) -> None:
        super()._import_fields(fields)
        rule = RULES[fields["method"]]
        self._rule = rule(*(fields[each.name] for each in dataclasses.fields(rule)))
        self._leads, self._stray_level = fields["leads"], fields.get("stray_level")
        check_members(self.gmms_, self.n_features_in_)
        checked(self.offset_, "offset_", ())
        for gmm, light, leads in zip(self.gmms_, self.light_, self._leads, strict=True):
            checked([light, leads], "light_ and leads", (2, Member(gmm).mixture.k))
