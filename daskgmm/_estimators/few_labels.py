"""Semi-supervised EM: each row without a label is shared among the classes by Bayes' rule.

The shares are found on a sample. Then the scans deal all unlabelled rows out by the same rule, and
the classes are fitted as if those rows had come with labels and weights.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from daskgmm._em.e_step import EStep
from daskgmm._em.fit import fit_many
from daskgmm._em.spec import FitResult
from daskgmm._em.tables import Fittable, Held, Regrouped
from daskgmm._engine.blocks import join_rows
from daskgmm._engine.warning import warn
from daskgmm._estimators.bayes_rule import Bayes
from daskgmm._estimators.members import Member
from daskgmm._families.family import DegenerateError
from daskgmm._summaries.summary import DataSummary, pooled, survey
from daskgmm._types import Groups, Rows

Summaries = dict[Hashable, DataSummary]
Shares = Mapping[Hashable, tuple[np.ndarray, ...]]  # by class: some rows, and its share of each

_BATCH_ROWS = 2**15  # that the shares are found on: more would sharpen them, and take longer
_FEWEST_ROWS = 200  # that a class keeps in the batch, so that many unlabelled rows do not drown it
_LEAST_SHARE = 1e-4  # of a row; a class that has less of it is spared the work
_TRACE = 1e-3  # of a row: what all unlabelled rows weigh at first
# Each round gives the classes new starts and floors, for the rows that they have by then.
_MOST_ROUNDS, _MOST_STEPS = 6, 50
_SETTLED = 1e-4  # of the unlabelled rows change class in a step
_ROUND_SETTLED = 2e-3  # and in a round


def unlabelled_among(labels: Collection[Hashable]) -> list[Hashable]:
    """The groups that have no class: None, and -1 unless other classes are negative too."""
    negative = [label for label in labels if isinstance(label, Real) and label < 0]
    found: list[Hashable] = [None] if None in labels else []
    return [*found, -1] if negative == [-1] else found


def warn_of_minus_one(found: Summaries) -> None:
    """Classes -1 and 1 alone are a common code for two real classes."""
    if -1 not in unlabelled_among(found) or 0 not in found:
        return
    if (share := found[-1].n_rows / sum(each.n_rows for each in found.values())) > 0.5:
        warn(
            f"Class -1 holds {share:.0%} of the rows, and is fitted as a class. If it marks rows "
            "without a label, pass semi_supervised=True."
        )


@dataclass(frozen=True)
class Dealer:
    """Adds each unlabelled row to the classes, with its weight times their probabilities."""

    bayes: Bayes

    def __call__(self, groups: Groups) -> Groups:
        dealt = {c: rows for c, rows in groups.items() if c in self.bayes.densities}
        if others := [rows for c, rows in groups.items() if c not in dealt]:
            rows = _joined(others)
            return _with_shares(dealt, rows, self.shares(rows))
        return dealt

    def shares(self, rows: Rows) -> Shares:
        found: dict[Hashable, list[tuple[np.ndarray, np.ndarray]]] = {}
        for start, piece in self.bayes.pieces(rows):
            proba = self.bayes.proba(piece)[0].T
            proba[proba < _LEAST_SHARE] = 0
            proba /= proba.sum(axis=0)
            for label, own in zip(self.bayes.densities, proba, strict=True):
                kept = np.flatnonzero(own)
                found.setdefault(label, []).append((start + kept, own[kept]))
        return {
            c: tuple(map(np.concatenate, zip(*parts, strict=True))) for c, parts in found.items()
        }


def deal_out(
    table: Fittable, found: Summaries, members: Mapping[Hashable, Member], seed: int, rows: int
) -> tuple[Fittable, Summaries]:
    """The table with only the members' classes, and their summaries. It takes one scan."""
    mean_weight = sum(s.weight for s in found.values()) / sum(s.n_rows for s in found.values())
    batch = _batch(found, np.random.default_rng((seed, 5)))
    labelled = {label: batch.pop(label) for label in members}
    unlabelled = _joined(list(batch.values()))
    em = _SampleEM(table, members, labelled, unlabelled, mean_weight, seed)
    dealt = Regrouped(table, em.dealer())
    return dealt, _counted(survey(dealt, seed, rows), mean_weight)


def _batch(found: Summaries, rng: np.random.Generator) -> dict[Hashable, Rows]:
    """The same share of each group, but for small ones. It weighs as the rows that it holds."""
    seen = min(each.drawn.as_seen(each.row_weight).weight / each.weight for each in found.values())
    share = min(_BATCH_ROWS / sum(each.n_rows for each in found.values()), seen)
    batch = {}
    for label, each in found.items():
        size = min(max(round(share * each.n_rows), _FEWEST_ROWS), each.n_rows)
        batch[label] = each.drawn.thin(size, rng).weighing(each.weight * size / each.n_rows).rows
    return batch


@dataclass(frozen=True)
class _SampleEM:
    table: Fittable
    members: Mapping[Hashable, Member]
    labelled: Groups
    unlabelled: Rows
    mean_weight: float
    seed: int

    def dealer(self) -> Dealer:
        """At first the classes are thin and lean on their pooled covariance, which steadies EM."""
        shares = self._traces()
        for _ in range(_MOST_ROUNDS):
            before, (dealer, shares) = shares, self._round(shares)
            if self._moved(before, shares) < _ROUND_SETTLED:
                break
        return dealer

    def _traces(self) -> Shares:
        """Too little to move a class, but the floors then know the range of every column."""
        n, step = len(self.unlabelled), len(self.members)
        share = _TRACE * self.mean_weight / self.unlabelled.explicit_weights().sum()
        turns = {label: np.arange(first, n, step) for first, label in enumerate(self.members)}
        return {label: (own, np.full(len(own), share)) for label, own in turns.items()}

    def _round(self, shares: Shares) -> tuple[Dealer, Shares]:
        groups = _with_shares(self.labelled, self.unlabelled, shares)
        fits = self._fit_afresh(groups)
        for _ in range(_MOST_STEPS):
            weights = [rows.explicit_weights().sum() for rows in groups.values()]
            densities = {label: fit.m_step.density(fit.mixture) for label, fit in fits.items()}
            dealer = Dealer(Bayes(np.log(weights), densities))
            before, shares = shares, dealer.shares(self.unlabelled)
            if self._moved(before, shares) < _SETTLED:
                break
            groups = _with_shares(self.labelled, self.unlabelled, shares)
            for label, fit in fits.items():
                statistics = EStep(densities[label])(groups[label]).statistics
                with suppress(DegenerateError):  # the class stays as it was
                    fits[label] = replace(fit, mixture=fit.m_step.update(statistics, fit.mixture))
        return dealer, shares

    def _fit_afresh(self, groups: Groups) -> dict[Hashable, FitResult]:
        held = Held(self.table, groups)
        summaries = pooled(list(_counted(survey(held, self.seed), self.mean_weight).values()))
        specs = [
            member.limited(member.supported_by(summary)).spec(summary, self.seed)
            for member, summary in zip(self.members.values(), summaries, strict=True)
        ]
        return dict(zip(self.members, fit_many(held, specs), strict=True))

    def _moved(self, before: Shares, after: Shares) -> float:
        """The share of the unlabelled weight that has changed class."""
        weights, moved = self.unlabelled.explicit_weights(), 0.0
        for label in self.members:
            change = np.zeros(len(weights))
            change[after[label][0]] = after[label][1]
            change[before[label][0]] -= before[label][1]
            moved += float(weights @ abs(change))
        return moved / (2 * weights.sum())


def _with_shares(labelled: Groups, unlabelled: Rows, shares: Shares) -> Groups:
    groups, weights = dict(labelled), unlabelled.explicit_weights()
    for label, (places, own) in shares.items():
        if len(places):
            rows = replace(unlabelled[places], weights=weights[places] * own)
            groups[label] = _joined([labelled[label], rows]) if label in labelled else rows
    return groups


def _joined(parts: Sequence[Rows]) -> Rows:
    return join_rows([replace(part, weights=part.explicit_weights()) for part in parts])


def _counted(summaries: Summaries, mean_weight: float) -> Summaries:
    """A survey counts each share of a row as a row. This counts them as their sum."""
    counted = {}
    for label, old in summaries.items():
        new = replace(old, n_rows=max(int(old.weight / mean_weight), 1))
        counts = old.drawn.counts * (old.row_weight / new.row_weight)
        counted[label] = replace(new, drawn=replace(old.drawn, counts=counts))
    return counted
