"""The three ways to turn scores into flags. Rows that score below the offset are outliers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from scipy.special import logit

from daskgmm._anomaly.scores import Guarded, LowerSquares, Score
from daskgmm._engine.scan.table import Table
from daskgmm._engine.warning import warn
from daskgmm._summaries.queries import QueryBatch, Selection, SumQuery, check_scored
from daskgmm._summaries.ranks import Ranks, RankScores

_EXACT_RANKS = 2**23  # the most scores that the second scan keeps


@dataclass(frozen=True)
class ThresholdRule(ABC):
    method: ClassVar[str]
    default: ClassVar[float]
    needs_rows: ClassVar[bool] = False  # to move the cut

    @classmethod
    def fit(cls, table: Table, score: Score) -> ThresholdRule:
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
    def offset(self, threshold: float, score: Score, table: Table | None) -> float: ...


class Quantile(ThresholdRule):
    """Flags exactly the lowest-scoring share of the weight, in at most two scans."""

    method, default, needs_rows = "quantile", 0.99, True

    @staticmethod
    def allows(threshold: float) -> bool:
        return threshold <= 1

    def offset(self, threshold: float, score: Score, table: Table | None) -> float:
        assert table is not None
        guarded = Guarded(score)
        ranks = _ranks(table, RankScores(guarded))
        total = ranks.weights.sum()
        flagged = (1 - threshold) * total
        _warn_of_share(1 - threshold, max(total, len(ranks.scores)))
        if ranks.error:
            ranks = _ranks(table, RankScores(guarded, _EXACT_RANKS, *ranks.bracket(flagged)))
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
    def fit(cls, table: Table, score: Score) -> Deviations:
        guarded = Guarded(score, math.nan)  # empty rows, all alike, must not be the mode
        mode = float(_ranks(table, RankScores(guarded)).mode())
        squares, weight = table.scan(SumQuery(LowerSquares(guarded, mode), 2))
        return cls(mode, math.sqrt(squares / weight) if weight else 0.0)

    @staticmethod
    def allows(threshold: float) -> bool:
        return True

    def offset(self, threshold: float, score: Score, table: Table | None) -> float:
        return self.mode - threshold * max(self.deviation, 1e-9)


class GroupProbability(ThresholdRule):
    """Flags rows whose probability of the light components exceeds the threshold."""

    method, default = "component", 0.5

    @staticmethod
    def allows(threshold: float) -> bool:
        return 0 < threshold < 1

    def offset(self, threshold: float, score: Score, table: Table | None) -> float:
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
    elif share > 0 and n_rows < (needed := math.ceil(round(1 / share, 6)) - 1):  # n + 1 gaps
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


def _ranks(table: Table, question: RankScores) -> Ranks:
    answers = table.scan(QueryBatch([(Selection(), question)]))
    check_scored(len(answers))
    return answers[0]
