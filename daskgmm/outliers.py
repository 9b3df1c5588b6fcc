"""An outlier detector for stray rows and for small anomalous groups."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Sequence
from itertools import repeat
from numbers import Real
from typing import Any, ClassVar, Self

import pandas as pd
from scipy.special import logit
from sklearn.base import OutlierMixin
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from daskgmm._composite import Composite, stack_summaries
from daskgmm._engine import outputs
from daskgmm._engine.outputs import Output
from daskgmm._engine.schema import Schema
from daskgmm._engine.table import Table
from daskgmm._estimator import COMMON, COUNT, warn
from daskgmm._fit import ensemble
from daskgmm._fit.automatic import Automatic
from daskgmm._fit.collapse import without_spikes
from daskgmm._fit.group_start import GroupStart
from daskgmm._fit.loop import Race, run_races
from daskgmm._fit.subject import Subject, survey, with_distinct_rows
from daskgmm._mixtures import MixtureEstimator, check_scored, warn_of_constants
from daskgmm._model.anomaly import (
    Guarded,
    LowerSquares,
    MeanScore,
    OddsScore,
    Verdict,
    lightest,
    marked_down,
    measure_leads,
)
from daskgmm._model.density import Density
from daskgmm._model.queries import Questions, Selection, Sums
from daskgmm._model.ranks import Ranks, RankScores
from daskgmm._single import checked
from daskgmm._types import BOOLEAN, FLOAT, INTEGER, Data, FloatArray
from daskgmm.mixture import GaussianMixture

_THRESHOLDS = {"quantile": 0.99, "stddev": 3.0, "component": 0.5}
_GROUP_WEIGHT = 0.2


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
        "method": [StrOptions(set(_THRESHOLDS))],
        "threshold": [Interval(Real, 0, None, closed="left"), None],
        "max_group_weight": [Interval(Real, 0, 1, closed="left"), None],
    }
    _default_components = 2

    _method: str  # as fitted
    _stray_level: float | None
    _leads: Sequence[FloatArray] = ()  # for each mixture; models of format 1 have none
    _mode: float  # of the fitted scores, and their deviation below it: for "stddev"
    _deviation: float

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
        with self._draft() as draft:
            draft._method = self.method
            draft._threshold()
            with draft._fitting(X, sample_weight, unused=y) as table:
                draft._fit_mixtures(table, self._seed())
                if self.method == "stddev":
                    draft._measure_spread(table)
                draft._set_offset(table)
                draft.n_passes_ = table.n_passes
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
        with self._draft(threshold=threshold) as draft:
            if self._method != "quantile":
                draft._set_offset(None)
            elif X is None:
                raise ValueError("The quantile is taken on rows: call set_threshold(threshold, X).")
            else:
                with self._scanning(X, sample_weight) as table:
                    draft._set_offset(table)
        return self

    def predict(self, X: Data) -> Data:
        """-1 for an outlier, else +1. A skipped row has 0 in an array, and <NA> in a Series."""
        X, decoder = self._reading(X)
        output = Output({"prediction": INTEGER}, self._verdict().signs)
        return outputs.predict(X, decoder, output, skipped=0)

    def score_samples(self, X: Data) -> Data:
        """Each row's score: higher is more normal."""
        X, decoder = self._reading(X)
        return outputs.predict(X, decoder, Output({"score": FLOAT}, self._verdict().scores))

    def decision_function(self, X: Data) -> Data:
        """`score_samples - offset_`: below 0 is an outlier."""
        X, decoder = self._reading(X)
        return outputs.predict(X, decoder, Output({"decision": FLOAT}, self._verdict().margins))

    def summary(self) -> pd.DataFrame:
        """One row a component: its `mixture`, that one's summary, and whether it is `light`."""
        check_is_fitted(self)
        tables = (
            m.summary().assign(light=mask) for m, mask in zip(self.gmms_, self.light_, strict=True)
        )
        return stack_summaries(dict(enumerate(tables)), "mixture")

    def _threshold(self) -> float:
        method = self._method
        value = _THRESHOLDS[method] if self.threshold is None else self.threshold
        if not {"quantile": value <= 1, "stddev": True, "component": 0 < value < 1}[method]:
            raise ValueError(
                f'With method="{method}", threshold must lie between 0 and 1: {value}.'
            )
        return value

    @property
    def _group_weight(self) -> float:
        return _GROUP_WEIGHT if self.max_group_weight is None else self.max_group_weight

    @property
    def _uses_ensemble(self) -> bool:
        return self.n_components is None and self.mixture is None and self.method != "component"

    def _check_size(self, d: int) -> None:
        largest = self._ensemble_member(ensemble.FINE) if self._uses_ensemble else self._member()
        largest._check_size(d)

    def _fit_mixtures(self, table: Table, seed: int) -> None:
        member = self._member(schema=self._schema)
        subject = survey(table, seed)[None]
        member._check_weights([subject])
        most = ensemble.COARSE[-1] if self._uses_ensemble else member._most_components()
        (subject,) = with_distinct_rows(table, [subject], [most])
        warn_of_constants(subject.names, subject.columns)
        self._stray_level = None
        if self._uses_ensemble:
            self._fit_ensemble(subject, seed, table)
            return
        race = member._race(subject, seed)
        if self.method == "component":
            self._start_from_worst(race, seed)
        run_races(table, [race])
        member.n_passes_ = table.n_passes
        member._adopt(race)
        marks = self.method == "component" or self.max_group_weight is not None
        if not marks and race.runs[0].rule.may_collapse:
            kept = without_spikes(subject, member._mixture())
            if len(kept.sizes) < len(member._mixture().sizes):
                member._fitted()._keep(kept)
        self.gmms_: list[MixtureEstimator] = [member]
        self.light_ = [lightest(member._mixture().weights, self._group_weight) & marks]
        self._measure_leads(subject)
        if self.method == "component" and not self.light_[0].any():
            warn(
                f"No component is light: each holds more than max_group_weight="
                f"{self._group_weight} of the rows, so nothing is flagged. Raise it, use more "
                'components, or look for stray rows with method="quantile".'
            )

    def _ensemble_member(self, k: int) -> GaussianMixture:
        common = {name: getattr(self, name) for name in COMMON}
        kind = self.covariance_type or "full"
        return GaussianMixture(k, covariance_type=kind, tol=ensemble.TOL, **common)

    def _fit_ensemble(self, subject: Subject, seed: int, table: Table | None) -> None:
        """On all rows or, without a table, on the sample alone."""
        sizes = ensemble.sizes(subject)
        members = list(map(self._ensemble_member, sizes))
        subject, races = ensemble.with_ridge(subject), []
        for index, member in enumerate(members):
            member._set_schema(self._schema)
            races.append(member._race(subject, seed + index))
            races[-1].runs[0].start = ensemble.Standardised(member.n_components)
        if table is None:
            for race in races:
                race.rehearse(race.runs)
        else:
            run_races(table, races)
        self.gmms_, self.light_ = list(members), []
        for member, race, k in zip(members, races, sizes, strict=True):
            member.n_passes_ = table.n_passes if table else 0
            member._adopt_run(race.runs[0])  # unwarned: a component on a few strays is expected
            kept = ensemble.without_loners(subject, race.runs[0].mixture)
            member._keep(ensemble.steadied(subject, kept))
            self.light_.append(ensemble.light(member.weights_, self._group_weight, k))
        self._measure_leads(subject)
        if sizes[-1] not in ensemble.COARSE:
            self._stray_level = ensemble.stray_level(subject, self._marked_densities()[-1])

    def _start_from_worst(self, race: Race, seed: int) -> None:
        runs = [run for run in race.runs if isinstance(run.start, Automatic) and run.start.k > 1]
        if runs:
            rough = copy.copy(self)
            rough._fit_ensemble(race.subject, seed, None)
            score = MeanScore(rough._marked_densities(), rough._stray_level)
        for run in runs:
            run.start = GroupStart(run.start.k, score, self._group_weight)

    def _marked_densities(self) -> list[Density]:
        densities = (member._density() for member in self.gmms_)
        return list(map(marked_down, densities, self.light_, self._leads or repeat(0.0)))

    def _measure_leads(self, subject: Subject) -> None:
        self._leads = [
            measure_leads(member._density(), light, subject.sample.rows)
            for member, light in zip(self.gmms_, self.light_, strict=True)
        ]

    def _scorer(self) -> MeanScore | OddsScore:
        if self._method == "component":
            return OddsScore(self.gmm_._density(), self.light_[0])
        return MeanScore(self._marked_densities(), self._stray_level)

    def _measure_spread(self, table: Table) -> None:
        score = Guarded(self._scorer(), math.nan)  # empty rows, all alike, must not be the mode
        self._mode = float(_ranks(table, RankScores(score)).mode())
        squares, weight = table.scan(Sums(LowerSquares(score, self._mode), 2))
        self._deviation = math.sqrt(squares / weight) if weight else 0.0

    def _set_offset(self, table: Table | None) -> None:
        threshold = self._threshold()
        if self._method == "component":
            self.offset_ = float(-logit(threshold))
        elif self._method == "stddev" or table is None:
            self.offset_ = self._mode - threshold * max(self._deviation, 1e-9)
        else:
            score = Guarded(self._scorer(), 1e9)  # empty rows are never flagged, so they rank last
            ranks = _ranks(table, RankScores(score))
            total = ranks.weights.sum()
            flagged = (1 - threshold) * total
            if ranks.error:
                ranks = _ranks(table, RankScores(score, 2**23, *ranks.bracket(flagged)))
            self.offset_ = float(ranks.cut(flagged))
            _warn_of_ties(ranks, self.offset_, flagged, total)

    def _verdict(self) -> Verdict:
        return Verdict(self._scorer(), self.offset_)

    def _output(self, schema: Schema) -> Output:
        columns: dict[Hashable, Any] = {
            f"{self.prefix}is_outlier": BOOLEAN,
            f"{self.prefix}outlier_score": FLOAT,
        }
        return Output(columns, self._verdict().everything)

    def _check_state(self) -> None:
        self._check_members(self.gmms_, len(self._schema.positions))
        checked(self.offset_, "offset_", ())
        self._threshold()
        for member, light in zip(self.gmms_, self.light_, strict=True):
            checked(light, "light_", member._mixture().sizes.shape)
        for leads, light in zip(self._leads, self.light_, strict=bool(self._leads)):
            checked(leads, "leads", light.shape)


def _warn_of_ties(ranks: Ranks, cut: float, wanted: float, total: float) -> None:
    under = ranks.scores < cut
    flagged, above = ranks.below + ranks.weights[under].sum(), ranks.weights[~under]
    if len(above) and flagged < wanted / 2 and wanted >= 2 * above.min():
        warn(
            f"{flagged / total:.2%} of the rows are flagged, not {wanted / total:.2%}: the next "
            f"{above[0] / total:.2%} share one score, as repeated rows do. Lower `threshold` to "
            "flag them too."
        )


def _ranks(table: Table, question: RankScores) -> Ranks:
    answers = table.scan(Questions([(Selection(), question)]))
    check_scored(len(answers))
    return answers[0]
