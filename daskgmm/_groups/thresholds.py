"""A detector's threshold for each group, which holds its share of false alarms on new rows.

Each row is scored by a mixture fitted to the other folds of its group. Subtracting that mixture's
typical score gives a *residual*, which is comparable between groups. A large group has enough
residuals for its own threshold. A small one takes that of the groups of about its size, and a group
in between blends the two.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtri, logsumexp, xlogy

from daskgmm._groups.e_step import EStep
from daskgmm._groups.em import Fitter
from daskgmm._groups.mixtures import Mixtures
from daskgmm._groups.rows import GroupedRows, stable_order
from daskgmm._summaries.ranks import Ranks
from daskgmm._types import BoolArray, FloatArray, IntArray

# A fold's mixture has fewer rows than the final one. That matters most in small tables, where more
# folds are also cheap.
_FOLDS = 5
_FOLDS_OF_A_SMALL_TABLE = 10
_SMALL_TABLE = 50_000
# A fold's mixture is fitted to at most so many rows for each parameter, or in all if that is more.
# It then scores new rows as well as the final one does.
_ROWS_A_PARAMETER = 100
_AMPLE_ROWS = 2**13
# Groups are of about one size if their rows differ by less than this factor.
_SIZE_RATIO = math.sqrt(2)
# A threshold is taken from residuals of which at least so many lie below it, if there are any.
_LEAST_ALARMS = 30
# Of the residuals of each size, so many below the threshold are enough to send to the driver.
_ENOUGH_ALARMS = 400
_MOST_RESIDUALS = 2**19
# A group's own threshold counts half where this many of its rows lie below it.
_OWN_ALARMS = 5
# Groups of up to so many rows may be imitated by larger ones, each of which scores so many rows.
_TINY_GROUP = 16
_SCORED_ROWS = 4
# A row is a gross outlier if a normal distribution has a residual as low with this probability.
_GROSS = 1e-8
# The share of the rows that the method "stddev" is taken to flag, to say how many are enough.
_USUAL_SHARE = 0.01
# The log-odds that a row is normal, if no component is light.
_CERTAIN = 700.0


@dataclass(frozen=True)
class AlarmScore:
    """How normal a row is under its group's mixture, as `GMMOutlierDetector` has it for one."""

    e_step: EStep
    light: BoolArray  # (k,): the components that may hold anomalous rows
    markdown: FloatArray  # (k,): what the detector takes from their log density
    by_odds: bool  # whether the score is the log-odds of not belonging to those

    def __call__(self, rows: GroupedRows, mixtures: Mixtures) -> FloatArray:
        """(n,), in the order of the sorted rows."""
        scores, light = self.e_step.scores(rows, mixtures), self.light
        if self.by_odds and not light.any():
            return np.full(len(rows), _CERTAIN)
        if self.by_odds:
            return logsumexp(scores.joint[~light], axis=0) - logsumexp(scores.joint[light], axis=0)
        if light.any():
            joint = scores.joint - self.markdown[:, None]
            scores = replace(scores, joint=joint, log_density=logsumexp(joint, axis=0))
        score = scores.log_density
        if scores.missing_entropy is not None:
            score = score - (scores.proba * scores.missing_entropy).sum(axis=0)
        if (levels := self.e_step.levels) is not None:
            score = score + levels.lifts[rows.slots].sum(axis=0)
        return score


@dataclass(frozen=True)
class HeldOutScores:
    """Of one batch of groups."""

    own_cuts: FloatArray  # (G,): the threshold that each group's own residuals give
    # Some residuals, with their weights and the size class of the rows that their mixture had.
    residuals: FloatArray
    weights: FloatArray
    classes: IntArray


@dataclass(frozen=True)
class Calibration:
    score: AlarmScore
    share: float  # to flag
    deviations: float | None  # below the mode, for the method "stddev", in the place of the share
    novelty: bool  # whether the fitted rows are all normal
    n_folds: int
    rates: FloatArray  # by size class: the share of its residuals that are sent to the driver
    imitated: Sequence[tuple[int, int]]  # see `_sizes_to_imitate`
    seed: int

    @classmethod
    def of(
        cls,
        score: AlarmScore,
        n_rows: IntArray,
        seed: int,
        *,
        novelty: bool,
        share: float = _USUAL_SHARE,
        deviations: float | None = None,
    ) -> Calibration:
        """For groups that have so many rows."""
        n_folds = _FOLDS_OF_A_SMALL_TABLE if n_rows.sum() <= _SMALL_TABLE else _FOLDS
        totals = np.bincount(_size_classes(n_rows), n_rows)
        rates = _rows_for(_ENOUGH_ALARMS, share) / np.maximum(totals, 1)
        imitated = _sizes_to_imitate(n_rows, _rows_for(_ENOUGH_ALARMS, share))
        return cls(score, share, deviations, novelty, n_folds, rates, imitated, seed)

    def held_out(
        self, fitter: Fitter, rows: GroupedRows, keys: IntArray
    ) -> tuple[HeldOutScores, GroupedRows]:
        """The residuals, and the rows to fit: without gross outliers, unless all are normal.

        A small group's mixture would stretch to hold such a row, and then find it ordinary.
        """
        turns = _ranks_in_groups(rows, rows.uniforms(keys ^ self.seed))
        ordinary = np.ones(len(rows), bool)
        residuals, sizes = self._residuals(fitter, rows, turns, ordinary)
        if not self.novelty:
            ordinary = ~self._gross_outliers(rows, residuals)
            changed = rows.reduce(np.add, 1.0 * ~ordinary) > 0
            if (again := changed[rows.groups]).any():
                some = rows.of_groups(changed), turns[again], ordinary[again]
                residuals[again], sizes[again] = self._residuals(fitter, *some)
        classes = _size_classes(np.diff(rows.bounds)).clip(max=len(self.rates) - 1)
        sent = rows.uniforms(~keys ^ self.seed) < self.rates[classes][rows.groups]
        parts = [(residuals[sent], rows.weights[sent], sizes[sent])]
        parts += self._imitations(fitter, rows, turns, ordinary)
        found, weights, sizes = map(np.concatenate, zip(*parts, strict=True))
        scores = HeldOutScores(
            self._own_cuts(rows, residuals), found, weights, _size_classes(sizes)
        )
        return scores, rows if ordinary.all() else rows.where(ordinary)

    def offsets(
        self,
        mixtures: Mixtures,
        sizes: FloatArray,
        n_rows: IntArray,
        places: Sequence[IntArray],
        batches: Sequence[HeldOutScores],
    ) -> FloatArray:
        """(G,): the thresholds. `places` are the groups of each batch."""
        own_cuts = np.zeros(len(sizes))
        for groups, batch in zip(places, batches, strict=True):
            own_cuts[groups] = batch.own_cuts
        residuals, weights, classes = (
            np.concatenate([getattr(batch, name) for batch in batches])
            for name in ("residuals", "weights", "classes")
        )
        wanted, positions = np.unique(_size_classes(sizes), return_inverse=True)
        shared = []
        for size_class in wanted:
            distances = abs(classes - size_class)
            counts = np.bincount(distances).cumsum()
            near = distances <= np.searchsorted(counts, _rows_for(_LEAST_ALARMS, self.share))
            shared.append(self._cut(residuals[near], weights[near]))
        # A row of a large weight still gives only one residual.
        alarms = self.share * np.minimum(sizes, n_rows) * (self.deviations is None)
        trust = np.where(alarms >= 1, alarms / (alarms + _OWN_ALARMS), 0.0)
        # On this scale the residuals have light tails, so a far one does not decide the mean.
        cuts = trust * np.arcsinh(own_cuts) + (1 - trust) * np.arcsinh(shared)[positions]
        return usual_scores(mixtures) + np.sinh(cuts)

    def _residuals(
        self, fitter: Fitter, rows: GroupedRows, turns: IntArray, ordinary: BoolArray
    ) -> tuple[FloatArray, FloatArray]:
        """(n,): each row's residual, and the weight of the rows that its mixture was fitted to."""
        residuals, sizes = np.empty((2, len(rows)))
        folds, counts = turns % self.n_folds, np.diff(rows.bounds)[rows.groups]
        most = max(
            _ROWS_A_PARAMETER * max(each.n_parameters for each in fitter.m_steps), _AMPLE_ROWS
        )
        held = [folds == fold for fold in range(self.n_folds)]
        # The folds of a large group take different rows, so that their errors average out.
        kept = [
            ordinary & ~own & ((turns + fold * most) % counts < most)
            for fold, own in enumerate(held)
        ]
        # They stand for all its rows, or the prior would count for more than it finally does.
        rows = replace(rows, weights=rows.weights * np.maximum(counts / most, 1))
        order = stable_order(folds)
        residuals[order], _, sizes[order] = self._scores_after_fits(fitter, rows, kept, held)
        return residuals, sizes

    def _imitations(
        self, fitter: Fitter, rows: GroupedRows, turns: IntArray, ordinary: BoolArray
    ) -> Iterator[tuple[FloatArray, FloatArray, FloatArray]]:
        """The residuals, weights and sizes that larger groups give with only their first turns."""
        counts = np.diff(rows.bounds)[rows.groups]
        for size, largest in self.imitated:
            held = (turns >= size) & (turns < size + _SCORED_ROWS) & (counts <= largest)
            yield self._scores_after_fits(fitter, rows, [ordinary & (turns < size)], [held])

    def _scores_after_fits(
        self, fitter: Fitter, rows: GroupedRows, kept: list[BoolArray], held: list[BoolArray]
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The residuals, weights and sizes of each set of held rows, after a fit to its kept ones.

        All these fits share their steps.
        """
        fitted, scored = (GroupedRows.side_by_side([*map(rows.where, own)]) for own in (kept, held))
        if not len(scored):
            return np.empty(0), np.empty(0), np.empty(0)
        needed = scored.sizes > 0  # a group that has no row to score needs no mixture
        scored, fitted = scored.of_groups(needed), fitted.of_groups(needed)
        mixtures = fitter.fit(fitted).mixtures
        residuals = self.score(scored, mixtures) - usual_scores(mixtures)[scored.groups]
        return residuals, scored.weights, fitted.sizes[scored.groups]

    def _gross_outliers(self, rows: GroupedRows, residuals: FloatArray) -> BoolArray:
        """A group has at most as many as it is to have alarms, rounded up.

        A tiny group has none, since its other rows are too few to tell that a row does not belong.
        """
        d, counts = len(rows.numbers) + len(rows.slots), np.diff(rows.bounds)[rows.groups]
        lowest = _ranks_in_groups(rows, residuals) < self.share * counts
        return lowest & (counts > _TINY_GROUP) & (residuals < (d - chdtri(d, _GROSS)) / 2)

    def _own_cuts(self, rows: GroupedRows, residuals: FloatArray) -> FloatArray:
        """A new row lies below the m-th lowest of n in m cases of n + 1."""
        order, counts = _by_group_and_value(rows, residuals), np.diff(rows.bounds)
        cuts, filled = np.zeros(rows.n_groups), counts > 0
        if filled.any():
            cumulative, sizes = rows.weights[order].cumsum(), rows.sizes[filled]
            firsts, lasts = rows.bounds[:-1][filled], rows.bounds[1:][filled] - 1
            wanted = cumulative[lasts] - sizes + self.share * sizes * (1 + 1 / counts[filled])
            wanted = wanted.clip(cumulative[firsts], cumulative[lasts])
            cuts[filled] = np.sinh(np.interp(wanted, cumulative, np.arcsinh(residuals[order])))
        return cuts

    def _cut(self, residuals: FloatArray, weights: FloatArray) -> float:
        ranks = Ranks.of(residuals, weights)
        if self.deviations is None:
            return float(ranks.cut(self.share * weights.sum()))
        mode = ranks.mode()
        below = residuals <= mode
        squares = (weights * (mode - residuals) ** 2)[below].sum() / max(weights[below].sum(), 1)
        return mode - self.deviations * math.sqrt(squares)


def usual_scores(mixtures: Mixtures) -> FloatArray:
    """(G,): the mean log density of each mixture's own rows, if its components do not overlap."""
    by_component = (
        mixtures.log_peaks - mixtures.d / 2 + xlogy(mixtures.proba, mixtures.proba).sum(2)
    )
    return (mixtures.weights * by_component + xlogy(mixtures.weights, mixtures.weights)).sum(axis=1)


def _sizes_to_imitate(n_rows: IntArray, enough: float) -> list[tuple[int, int]]:
    """The sizes of tiny groups that the folds give too few residuals for.

    One row more or less matters to such a group, so larger ones are cut down to its size. With each
    size comes that of the largest groups that are needed for enough residuals.
    """
    sizes, counts = np.unique(n_rows, return_counts=True)
    tiny, found = sizes[sizes <= _TINY_GROUP], []
    for size in tiny[np.unique(_size_classes(tiny), return_index=True)[1]].tolist():
        from_folds = (sizes * counts)[sizes == size + 1].sum()
        supply = (counts * (sizes - size).clip(0, _SCORED_ROWS)).cumsum()
        if from_folds < enough and supply[-1]:
            found.append((size, int(sizes[np.searchsorted(supply[:-1], enough)])))
    return found


def _rows_for(alarms: int, share: float) -> float:
    """How many rows have so many alarms among them."""
    return alarms / max(share, _ENOUGH_ALARMS / _MOST_RESIDUALS)


def _size_classes(sizes: np.ndarray) -> IntArray:
    return (np.log1p(sizes + 1e-6) / math.log(_SIZE_RATIO)).astype(np.int64)


def _ranks_in_groups(rows: GroupedRows, values: FloatArray) -> IntArray:
    ranks = np.empty(len(rows), np.int64)
    ranks[_by_group_and_value(rows, values)] = rows.turns
    return ranks


def _by_group_and_value(rows: GroupedRows, values: FloatArray) -> IntArray:
    order = np.argsort(values)
    return order[stable_order(rows.groups[order])]
