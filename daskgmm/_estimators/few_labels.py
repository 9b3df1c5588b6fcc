"""Semi-supervised EM: each row without a label is shared among the classes by Bayes' rule.

The shares are found on a sample. Then the scans deal all unlabelled rows out by the same rule, and
the classes are fitted as if those rows had come with labels and weights.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
from scipy.special import logsumexp

from daskgmm._classification.bayes_rule import Bayes
from daskgmm._components.statistics import DegenerateError
from daskgmm._em.e_step import EStep
from daskgmm._em.fit import fit_many
from daskgmm._em.selection import criteria
from daskgmm._em.spec import FitResult
from daskgmm._em.tables import Fittable, Held, Regrouped
from daskgmm._engine.input.blocks import join_rows
from daskgmm._engine.warning import warn
from daskgmm._estimators.members import Member
from daskgmm._estimators.mixture import GaussianMixture
from daskgmm._summaries.summary import DataSummary, pooled, survey
from daskgmm._types import FloatArray, Groups, Rows

Summaries = dict[Hashable, DataSummary]
Shares = Mapping[Hashable, tuple[np.ndarray, ...]]  # by class: some rows, and its share of each

_BATCH_ROWS = 2**15  # that the shares are found on: more would sharpen them, and take longer
_FEWEST_ROWS = 200  # that a class keeps in the batch, so that many unlabelled rows do not drown it
_LEAST_SHARE = 1e-4  # of a row; a class that has less of it is spared the work
_TRACE = 1e-3  # of a row: what all unlabelled rows weigh at first
# Each round gives the classes new starts and floors, for the rows that they have by then. The first
# are short, since EM would follow floors that came from too few rows.
_STEPS_BY_ROUND = 2, 4, 8, 50, 50, 50
_SETTLED = 1e-4  # of the unlabelled rows change class in a step
_ROUND_SETTLED = 2e-3  # and in a round
_FOLDS, _CLEAR_LOSS = 5, 2.0  # standard errors by which the unlabelled rows must harm, to be left


def unlabelled_among(labels: Collection[Hashable]) -> list[Hashable]:
    """The groups that have no class: None, and -1 unless it is beside negative ones or 1 alone."""
    negative = [label for label in labels if isinstance(label, Real) and label < 0]
    found: list[Hashable] = [None] if None in labels else []
    is_a_sign = set(labels) - {None} == {-1, 1}
    if "-1" in labels and not any(re.fullmatch(r"-(?!1$)\d+|1", str(each)) for each in labels):
        return [*found, "-1"]  # Dask makes text of a column that has -1 beside text
    return [*found, -1] if negative == [-1] and not is_a_sign else found


def warn_of_minus_one(found: Summaries) -> None:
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
        pieces = ((start, self.bayes.proba(piece)[0].T) for start, piece in self.bayes.pieces(rows))
        return _sparse(self.bayes.densities, pieces)


def _sparse(classes: Collection[Hashable], pieces: Iterable[tuple[int, FloatArray]]) -> Shares:
    """From each piece's first row, and its (classes, n) probabilities."""
    found: dict[Hashable, list[tuple[np.ndarray, np.ndarray]]] = {label: [] for label in classes}
    for start, proba in pieces:
        proba[proba < _LEAST_SHARE * proba.max(axis=0)] = 0
        for label, own in zip(classes, proba / proba.sum(axis=0), strict=True):
            kept = np.flatnonzero(own)
            found[label].append((start + kept, own[kept]))
    return {c: tuple(map(np.concatenate, zip(*parts, strict=True))) for c, parts in found.items()}


def deal_out(
    table: Fittable, found: Summaries, members: Mapping[Hashable, Member], seed: int, rows: int
) -> tuple[Fittable, Summaries]:
    """The table to fit the members' classes to, and their summaries. It takes one scan."""
    mean_weight = sum(s.weight for s in found.values()) / sum(s.n_rows for s in found.values())
    batch = _batch(found, np.random.default_rng((seed, 5)))
    labelled = {label: batch.pop(label) for label in members}
    unlabelled = _joined(list(batch.values()))
    em = _SampleEM(table, members, labelled, unlabelled, mean_weight, seed)
    dealer = em.dealer()
    if em.misleads(dealer):
        warn(
            "The classes are not the clusters of these rows: with the unlabelled ones, clearly "
            "more labelled rows are misclassified. So only the labelled rows are fitted. More "
            "n_components a class may let the others help."
        )
        return table, found
    dealt = Regrouped(table, dealer)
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
        """From the labelled rows. Where those cannot place several components, clusters may."""
        dealer = self._converged(self._traces())
        if all(member.most_components == 1 for member in self.members.values()):
            return dealer
        return min(dealer, self._converged(self._by_clusters()), key=self._bic)

    def misleads(self, dealer: Dealer) -> bool:
        """By McNemar's test on the labelled rows, against fits that lack each fold of those."""
        ours = [dealer.bayes.classes(rows)[0] == c for c, rows in enumerate(self.labelled.values())]
        if sum((~right).sum() for right in ours) < _CLEAR_LOSS**2:
            return False
        lost = gained = 0
        for fold in range(_FOLDS):
            held = {c: np.arange(len(rows)) % _FOLDS == fold for c, rows in self.labelled.items()}
            held = {c: mask & (len(mask) > 1) for c, mask in held.items()}
            rest = {c: rows[~held[c]] for c, rows in self.labelled.items()}
            alone = _bayes(rest, self._fit_afresh(rest, self.members))
            for place, (c, rows) in enumerate(self.labelled.items()):
                theirs, own = alone.classes(rows[held[c]])[0] == place, ours[place][held[c]]
                lost, gained = lost + (theirs & ~own).sum(), gained + (own & ~theirs).sum()
        return bool(lost - gained > _CLEAR_LOSS * np.sqrt(lost + gained))

    def _converged(self, shares: Shares) -> Dealer:
        for steps in _STEPS_BY_ROUND:
            before, (dealer, shares) = shares, self._round(shares, steps)
            if self._moved(before, shares) < _ROUND_SETTLED:
                break
        return dealer

    def _bic(self, dealer: Dealer) -> float:
        """Of the labelled rows with their classes, and of the others without."""
        bayes, weights = dealer.bayes, self.unlabelled.explicit_weights()
        total = weights @ logsumexp(bayes.log_joint(self.unlabelled), axis=0)
        weight, n_parameters = weights.sum(), 0
        for log_prior, (label, density) in zip(
            bayes.log_priors, bayes.densities.items(), strict=True
        ):
            rows = self.labelled[label]
            total += rows.explicit_weights() @ (log_prior + density.log_density(rows))
            weight += rows.explicit_weights().sum()
            n_parameters += density.model.n_parameters(len(density.offsets))
        row_weight = min(self.mean_weight, 1)
        return criteria(total / row_weight, 0, n_parameters, weight / row_weight)["bic"]

    def _by_clusters(self) -> Shares:
        """Each cluster goes to the classes of its labelled rows, wherever it lies."""
        first = next(iter(self.members.values()))
        k = sum(member.most_components for member in self.members.values())
        k = min(k, sum(map(len, self.labelled.values())))  # more would have no label
        settings = first.grid[0][1].for_columns(self.table.encoding).settings
        member = Member.of(GaussianMixture(), settings | {"n_components": k, "noise": False})
        everything = _joined([*self.labelled.values(), self.unlabelled])
        density = self._fit_afresh({None: everything}, {None: member})[None].mixture.density
        votes = np.array(
            [
                density.evaluate(rows, proba=True).proba.sum(axis=0)
                for rows in self.labelled.values()
            ]
        )
        votes += _TRACE * self.mean_weight
        proba = (votes / votes.sum(axis=0)) @ density.responsibilities(self.unlabelled)
        return _sparse(self.members, [(0, proba)])

    def _traces(self) -> Shares:
        """Too little to move a class, but the floors then know the range of every column.

        The classes are thin and lean on their pooled covariance, which steadies the first round.
        """
        n, step = len(self.unlabelled), len(self.members)
        share = _TRACE * self.mean_weight / self.unlabelled.explicit_weights().sum()
        turns = {label: np.arange(first, n, step) for first, label in enumerate(self.members)}
        return {label: (own, np.full(len(own), share)) for label, own in turns.items()}

    def _round(self, shares: Shares, steps: int) -> tuple[Dealer, Shares]:
        groups = _with_shares(self.labelled, self.unlabelled, shares)
        fits = self._fit_afresh(groups, self.members)
        for _ in range(steps):
            dealer = Dealer(_bayes(groups, fits))
            before, shares = shares, dealer.shares(self.unlabelled)
            if self._moved(before, shares) < _SETTLED:
                break
            groups = _with_shares(self.labelled, self.unlabelled, shares)
            for label, fit in fits.items():
                statistics = EStep(dealer.bayes.densities[label])(groups[label]).statistics
                with suppress(DegenerateError):  # the class stays as it was
                    fits[label] = replace(fit, mixture=fit.m_step.update(statistics, fit.mixture))
        return dealer, shares

    def _fit_afresh(
        self, groups: Groups, members: Mapping[Hashable, Member]
    ) -> dict[Hashable, FitResult]:
        held = Held(self.table, groups)
        summaries = pooled(list(_counted(survey(held, self.seed), self.mean_weight).values()))
        specs = [
            member.limited(member.supported_by(summary)).spec(summary, self.seed)
            for member, summary in zip(members.values(), summaries, strict=True)
        ]
        return dict(zip(members, fit_many(held, specs), strict=True))

    def _moved(self, before: Shares, after: Shares) -> float:
        """The share of the unlabelled weight that has changed class."""
        weights, moved = self.unlabelled.explicit_weights(), 0.0
        for label in self.members:
            change = np.zeros(len(weights))
            change[after[label][0]] = after[label][1]
            change[before[label][0]] -= before[label][1]
            moved += float(weights @ abs(change))
        return moved / (2 * weights.sum())


def _bayes(groups: Groups, fits: Mapping[Hashable, FitResult]) -> Bayes:
    weights = np.array([rows.explicit_weights().sum() for rows in groups.values()])
    densities = {label: fit.m_step.density(fit.mixture) for label, fit in fits.items()}
    return Bayes(np.log(weights / weights.sum()), densities)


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
