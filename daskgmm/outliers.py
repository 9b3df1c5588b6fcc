"""An outlier detector for stray rows and for small anomalous groups."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy.special import logit
from sklearn.base import OutlierMixin
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from daskgmm._composite import Composite, stack_summaries
from daskgmm._engine import outputs
from daskgmm._engine.outputs import BOOLEAN, FLOAT, INTEGER, Output
from daskgmm._engine.schema import Schema
from daskgmm._engine.table import Table
from daskgmm._estimator import COUNT, warn
from daskgmm._fit.automatic import Automatic
from daskgmm._fit.group_start import GroupStart
from daskgmm._fit.loop import Race, run_races
from daskgmm._fit.subject import Subject, survey, with_distinct_rows
from daskgmm._mixtures import MixtureEstimator, check_scored, warn_of_constants
from daskgmm._model.anomaly import LowerSquares, MeanScore, OddsScore, lightest, marked_down
from daskgmm._model.queries import Questions, Selection, Sums
from daskgmm._model.ranks import Ranks, RankScores
from daskgmm._single import checked
from daskgmm._types import BoolArray, Data, FloatArray, Rows
from daskgmm.mixture import GaussianMixture

_THRESHOLDS = {"quantile": 0.99, "stddev": 3.0, "component": 0.5}
_GROUP_WEIGHT = 0.2
_ENSEMBLE = (1, 2, 4, 8)  # components
_RIDGE = 1e-3  # of each column's variance: a thin direction should not outvote the others


class GMMOutlierDetector(OutlierMixin, Composite):
    """Flags rows that a Gaussian mixture finds unlikely, or puts in a light component.

    With no `n_components` and no `mixture`, the first two methods score by the mean log density
    of mixtures with 1, 2, 4 and 8 components, whose light components lose 20 nats. With either,
    the score is that mixture's log density. `columns`, `missing`, `cache_size`, `prefix` and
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
        """Move the cut, without fitting again. The quantile is taken on X, which only it needs."""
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

    def _fit_mixtures(self, table: Table, seed: int) -> None:
        member = self._member(schema=self._schema)
        untold = self.n_components is None and self.mixture is None and self.method != "component"
        subject = survey(table, seed)[None]
        member._check_weights([subject])
        most = _ENSEMBLE[-1] if untold else member._most_components()
        (subject,) = with_distinct_rows(table, [subject], [most])
        warn_of_constants(subject.names, subject.columns)
        if untold:
            self.gmms_, races = self._ensemble(subject, seed)
        else:
            self.gmms_, races = [member], [member._race(subject, seed)]
        if self.method == "component":
            self._start_from_worst(races[0], seed)
        run_races(table, races)
        for each, race in zip(self.gmms_, races, strict=True):
            each.n_passes_ = table.n_passes
            if untold and isinstance(each, GaussianMixture) and (run := race.winner()):
                each._adopt_run(run)  # unwarned: a component on a few strays is expected here
            else:
                each._adopt(race)

        marks = untold or self.method == "component" or self.max_group_weight is not None
        self.light_ = [self._light(m._mixture().weights, untold) & marks for m in self.gmms_]
        if self.method == "component" and not self.light_[0].any():
            warn(
                f"No component is light: each holds more than max_group_weight="
                f"{self._group_weight} of the rows, so nothing is flagged. Raise it, use more "
                'components, or look for stray rows with method="quantile".'
            )

    def _light(self, weights: FloatArray, in_ensemble: bool) -> BoolArray:
        light = lightest(weights, self._group_weight)
        # Among many equal clusters, the lightest are no more anomalous than the rest.
        return light & (weights < 0.75 / len(weights)) if in_ensemble else light

    def _ensemble(self, subject: Subject, seed: int) -> tuple[list[MixtureEstimator], list[Race]]:
        subject = replace(
            subject, added_variance=_RIDGE * subject.scales.bulk_variance(subject.columns)
        )
        members = []
        for k in _ENSEMBLE:
            if subject.count_distinct(k) == k:
                common = {name: getattr(self, name) for name in ("columns", "missing", "prefix")}
                kind = self.covariance_type or "full"
                members.append(GaussianMixture(k, covariance_type=kind, tol=1e-3, **common))
                members[-1]._set_schema(self._schema)
        return list(members), [member._race(subject, seed) for member in members]

    def _start_from_worst(self, race: Race, seed: int) -> None:
        runs = [run for run in race.runs if isinstance(run.start, Automatic) and run.start.k > 1]
        if not runs:
            return
        densities = []
        for rough in self._ensemble(race.subject, seed)[1]:  # fitted to the sample alone
            rough.rehearse()
            mixture = rough.runs[0].mixture
            densities.append(marked_down(mixture.density, self._light(mixture.weights, True)))
        for run in runs:
            assert isinstance(run.start, Automatic)
            run.start = GroupStart(run.start.k, MeanScore(densities), self._group_weight)

    def _scorer(self) -> MeanScore | OddsScore:
        densities = [member._density() for member in self.gmms_]
        if self._method == "component":
            return OddsScore(densities[0], self.light_[0])
        return MeanScore(list(map(marked_down, densities, self.light_)))

    def _measure_spread(self, table: Table) -> None:
        self._mode = float(_ranks(table, RankScores(self._scorer())).mode())
        squares, weight = table.scan(Sums(LowerSquares(self._scorer(), self._mode), 2))
        self._deviation = math.sqrt(squares / weight) if weight else 0.0

    def _set_offset(self, table: Table | None) -> None:
        threshold = self._threshold()
        if self._method == "component":
            self.offset_ = float(-logit(threshold))
        elif self._method == "stddev" or table is None:
            self.offset_ = self._mode - threshold * max(self._deviation, 1e-9)
        else:
            ranks = _ranks(table, RankScores(self._scorer()))
            flagged = (1 - threshold) * ranks.weights.sum()
            if ranks.error:
                ranks = _ranks(table, RankScores(self._scorer(), 2**23, *ranks.bracket(flagged)))
            self.offset_ = float(ranks.cut(flagged))

    def _verdict(self) -> _Verdict:
        return _Verdict(self._scorer(), self.offset_)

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


def _ranks(table: Table, question: RankScores) -> Ranks:
    answers = table.scan(Questions([(Selection(), question)]))
    check_scored(len(answers))
    return answers[0]


@dataclass(frozen=True)
class _Verdict:
    score: MeanScore | OddsScore
    offset: float

    def scores(self, rows: Rows) -> Sequence[np.ndarray]:
        scores = self.score(rows)
        if rows.has_holes:  # a row without values shows nothing unusual
            empty = np.isnan(rows.values).all(axis=1)
            scores[empty] = np.maximum(scores[empty], self.offset)
        return [scores]

    def margins(self, rows: Rows) -> Sequence[np.ndarray]:
        return [self.scores(rows)[0] - self.offset]

    def signs(self, rows: Rows) -> Sequence[np.ndarray]:
        return [np.where(self.margins(rows)[0] < 0, -1, 1)]

    def everything(self, rows: Rows) -> Sequence[np.ndarray]:
        (margins,) = self.margins(rows)
        return [margins < 0, -margins]
