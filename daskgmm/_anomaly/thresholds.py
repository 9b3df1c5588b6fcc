"""The three ways to turn scores into flags. Rows that score below the offset are outliers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from scipy.special import logit

from daskgmm._anomaly.scores import Guarded, LowerSquares, Score, quantile
from daskgmm._engine.scan.table import Table
from daskgmm._engine.warning import warn
from daskgmm._summaries.queries import QueryBatch, Selection, SumQuery, check_scored
from daskgmm._summaries.ranks import Ranks, RankScores
from daskgmm._summaries.sample import MANY_ROWS
from daskgmm._summaries.summary import DataSummary
from daskgmm._summaries.survey import SAMPLE_VALUES

# The most scores that the first scan for a quantile keeps. With more, it takes a second scan.
_LOWEST_SCORES = 2**20


@dataclass(frozen=True)
class Scored:
    """A score, and the rows to apply it to. Only the quantile needs any to move its cut."""

    score: Score
    table: Table | None = None
    summary: DataSummary | None = None  # of the table, if it has been surveyed

    def ranks(self, question: RankScores) -> Ranks:
        assert self.table is not None
        answers = self.table.scan(QueryBatch([(Selection(), question)]))
        check_scored(len(answers))
        return answers[0]

    def lowest(self, share: float) -> tuple[Ranks, float]:
        """The ranks of more than the lowest-scoring share of the weight, and the whole weight.

        A sample shows which scores are far too high to matter. A scan that skips those can
        usually keep all the others.
        """
        question, summary = RankScores(Guarded(self.score)), self.summary
        if summary is not None and summary.n_rows > question.limit:
            rows = summary.drawn.thin(MANY_ROWS, np.random.default_rng(0)).rows
            ample = min(2 * share + 1 / math.sqrt(len(rows)), 1)
            high = quantile(question.score(rows), rows, ample)
            ranks = self.ranks(replace(question, limit=_LOWEST_SCORES, high=high))
            if ranks.weights[:-1].sum() > share * summary.weight:
                return ranks, summary.weight
        ranks = self.ranks(question)
        return ranks, float(ranks.weights.sum())


@dataclass(frozen=True)
class ThresholdRule(ABC):
    method: ClassVar[str]
    default: ClassVar[float]
    needs_rows: ClassVar[bool] = False  # to move the cut

    @classmethod
    def fit(cls, scored: Scored) -> ThresholdRule:
        """The rule, with what it keeps of the fitted scores."""
        return cls()

    @classmethod
    def checked(cls, threshold: float | None) -> float:
        value = cls.default if threshold is None else threshold
        if not cls.allows(value):
            raise ValueError(
                f'With method="{cls.method}", threshold must lie between 0 and 1: {value}.'
            )
        return value

    @staticmethod
    @abstractmethod
    def allows(threshold: float) -> bool: ...

    @abstractmethod
    def offset(self, threshold: float, scored: Scored) -> float: ...


class Quantile(ThresholdRule):
    """Flags exactly the lowest-scoring share of the weight, in one scan or two."""

    method, default, needs_rows = "quantile", 0.99, True

    @staticmethod
    def allows(threshold: float) -> bool:
        return threshold <= 1

    def offset(self, threshold: float, scored: Scored) -> float:
        ranks, total = scored.lowest(1 - threshold)
        flagged = (1 - threshold) * total
        n_rows = scored.summary.n_rows if scored.summary else len(ranks.scores)
        _warn_of_share(1 - threshold, max(total, n_rows))
        if ranks.error:
            bounds = ranks.bracket(flagged)
            ranks = scored.ranks(RankScores(Guarded(scored.score), SAMPLE_VALUES, *bounds))
        offset = float(ranks.cut(flagged))
        _warn_of_ties(ranks, offset, flagged, total)
        return offset


@dataclass(frozen=True)
class Deviations(ThresholdRule):
    """Cuts some deviations below the mode of the fitted scores."""

    method, default = "stddev", 3.0
    mode: float
    deviation: float  # about the mode, of the scores below it

    @classmethod
    def fit(cls, scored: Scored) -> Deviations:
        assert scored.table is not None
        # Rows without any value all score alike, and must not become the mode.
        guarded = Guarded(scored.score, math.nan)
        mode = float(scored.ranks(RankScores(guarded)).mode())
        squares, weight = scored.table.scan(SumQuery(LowerSquares(guarded, mode), 2))
        return cls(mode, math.sqrt(squares / weight) if weight else 0.0)

    @staticmethod
    def allows(threshold: float) -> bool:
        return True

    def offset(self, threshold: float, scored: Scored) -> float:
        return self.mode - threshold * max(self.deviation, 1e-9)


class GroupProbability(ThresholdRule):
    """Flags rows whose probability of the light components exceeds the threshold."""

    method, default = "component", 0.5

    @staticmethod
    def allows(threshold: float) -> bool:
        return 0 < threshold < 1

    def offset(self, threshold: float, scored: Scored) -> float:
        return float(-logit(threshold))


RULES: dict[str, type[ThresholdRule]] = {
    rule.method: rule for rule in (Quantile, Deviations, GroupProbability)
}


def _warn_of_share(share: float, n_rows: float) -> None:
    if share > 0.5:
        warn(
            f"threshold={1 - share:g} flags {share:.0%} of the rows, since it is the share to "
            f"keep. To flag {100 * (1 - share):g}%, give contamination={1 - share:g} instead."
        )
    elif share > 0 and n_rows < (needed := math.ceil(round(1 / share, 6)) - 1):
        warn(
            f"Too few rows to resolve a share of {100 * share:g}%: that takes {needed:,} rows, and "
            f"X has {n_rows:,.0f}. New rows may be flagged more often. Use more rows, or a larger "
            "`contamination`."
        )


def _warn_of_ties(ranks: Ranks, cut: float, wanted: float, total: float) -> None:
    under = ranks.scores < cut
    flagged, above = ranks.below + ranks.weights[under].sum(), ranks.weights[~under]
    if len(above) and flagged < wanted / 2 and wanted >= 2 * above.min():
        warn(
            f"{flagged / total:.2%} of the rows are flagged, not {wanted / total:.2%}: the next "
            f"{above[0] / total:.2%} share one score, as repeated rows do. Raise `contamination`, "
            "or lower `threshold`, to flag them too."
        )
