"""Chooses the prior under which the groups' mixtures best predict rows that they have not seen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from daskgmm._groups.em import Pooled
from daskgmm._groups.mixtures import GroupStatistics, Mixtures, as_matrices, diagonals
from daskgmm._groups.prior import GroupPrior, Shifts, Strengths, overall_moments
from daskgmm._groups.rows import GroupedRows
from daskgmm._groups.starts import matching_order
from daskgmm._types import FloatArray, Mapper

# The sample's rows, which bound the time that the choice takes.
SAMPLE_ROWS = 2**16
# One in this many rows is held out at a time. A small sample takes several turns.
_FOLDS = 5

# Strengths, in rows, are searched from the first by factors of the second, between the limits.
FIRST_STRENGTH = 16.0
_FACTOR = 4.0
_WEAKEST = 2.0**-12
_STRONGEST = 2.0**24
# A change must gain this much in the mean log density, to be worth the next trial.
_LEAST_GAIN = 2e-4
# Shifts loosen the meaning of a component, so they must gain this much.
_CLEAR_GAIN = 0.01
# A held-out row counts as at most this much less likely than the rarest rows are in the model of
# all rows, so that a few gross errors cannot make the choice.
_LARGEST_LOSS = 50.0
_RAREST = 0.002

_TEMPLATE_STEPS = 20
# A trial needs no exact fit: it ends at this gain in the mean log-likelihood, or these steps.
_TRIAL_TOL = 1e-3
_TRIAL_STEPS = 15
# The shifts' variance is at least this share of that within a group, which keeps it invertible.
_LEAST_SHIFT = 1e-6


def choose_prior(
    plain: Pooled,
    sample: GroupedRows,
    stands_for: FloatArray,
    seed: int,
    mapper: Mapper,
) -> Pooled:
    """The best fitter for a sample of groups. Each of their rows `stands_for` (G,) rows."""
    m_step = plain.m_steps[0]
    plain = replace(
        plain, prior=replace(plain.prior, rows_needed=m_step.k * m_step.model.rows_needed)
    )
    trial = _Trial.of(plain, sample, stands_for, seed)
    if not len(trial.held_out):
        return plain
    quick = replace(plain, tol=_TRIAL_TOL, max_iter=min(plain.max_iter, _TRIAL_STEPS))
    candidates = [quick]
    if plain.whole.d and sample.n_groups > 1:
        candidates += [replace(quick, prior=each) for each in _shifted_priors(quick, sample)]
    unshifted, *shifted = mapper(trial.tuned, candidates)
    best, others = unshifted, sorted(shifted, key=lambda result: result.score)[-1:]
    best = next((other for other in others if other.score > best.score + _CLEAR_GAIN), best)
    chosen = replace(plain, prior=best.fitter.prior)
    if plain.whole.k == 1 or not trial.loses_to_fitting_alone(chosen):
        return chosen
    best = trial.tuned(replace(best.fitter, tries_own_starts=True))
    return replace(plain, prior=best.fitter.prior, tries_own_starts=True)


class _Result(NamedTuple):
    fitter: Pooled
    mixtures: Mixtures
    score: float  # the mean log density of the held-out rows


@dataclass(frozen=True)
class _Trial:
    """Each turn's groups are groups of their own, so that one batch fits all turns."""

    plain: Pooled
    fitted: GroupedRows
    held_out: GroupedRows

    @classmethod
    def of(cls, plain: Pooled, sample: GroupedRows, stands_for: FloatArray, seed: int) -> _Trial:
        folds = np.random.default_rng(seed).permutation(len(sample)) % _FOLDS
        turns = range(min(max(SAMPLE_ROWS // (len(sample) + 1), 1), _FOLDS))
        weighted = replace(sample, weights=sample.weights * stands_for[sample.groups])
        return cls(
            plain,
            GroupedRows.side_by_side([sample.where(folds != turn) for turn in turns]),
            GroupedRows.side_by_side([weighted.where(folds == turn) for turn in turns]),
        )

    def tuned(self, fitter: Pooled) -> _Result:
        """With the best strengths.

        They are searched with each row's responsibilities held fixed, so that a try takes only an
        M-step. A new fit then shows whether they gain, and the search goes on from there.
        """
        best, parts = self._run(fitter), _parts(fitter.whole)
        while True:
            statistics = fitter.e_step.statistics(self.fitted, best.mixtures)
            attempt = partial(self._stepped, statistics, best.mixtures)
            proposed = first = attempt(best.fitter)
            for some in parts, *([part] for part in parts):
                proposed = _climbed(attempt, proposed, some)
            if proposed.score < first.score + _LEAST_GAIN:
                return best
            if (other := self._run(proposed.fitter)).score < best.score + _LEAST_GAIN:
                return max(best, other, key=lambda result: result.score)
            best = other

    def loses_to_fitting_alone(self, fitter: Pooled) -> bool:
        """Whether the large groups do better without any prior.

        Only then may they have starts of their own, since those loosen the meaning of a component:
        a group that lacks a cluster would spend that component on something else.
        """
        large = fitter.has_rows_for_a_start(self.fitted)
        if not large.any():
            return False
        mixtures = fitter.fit(self.fitted).mixtures
        pooled = self._score(mixtures)
        mixtures[large] = fitter.alone().fit(self.fitted.of_groups(large)).mixtures
        return self._score(mixtures) > pooled + _LEAST_GAIN

    def _run(self, fitter: Pooled) -> _Result:
        mixtures = fitter.fit(self.fitted).mixtures
        return _Result(fitter, mixtures, self._score(mixtures))

    def _stepped(self, statistics: GroupStatistics, previous: Mixtures, fitter: Pooled) -> _Result:
        mixtures, _ = fitter.m_steps[0].update(statistics, previous, fitter.prior)
        return _Result(fitter, mixtures, self._score(mixtures))

    def _score(self, mixtures: Mixtures) -> float:
        log_density = self._log_density(mixtures).clip(min=self._lowest)
        return float(np.average(log_density, weights=self.held_out.weights))

    def _log_density(self, mixtures: Mixtures) -> FloatArray:
        return self.plain.e_step.scores(self.held_out, mixtures).log_density

    @cached_property
    def _lowest(self) -> float:
        under_whole = self._log_density(self.plain.whole.repeated(self.held_out.n_groups))
        return float(np.quantile(under_whole, _RAREST, method="higher")) - _LARGEST_LOSS


def _climbed(attempt: Callable[[Pooled], _Result], best: _Result, parts: Sequence[str]) -> _Result:
    """Raise the strengths of some parts together while that gains, or else lower them."""
    first = best
    for factor in _FACTOR, 1 / _FACTOR:
        gain = np.inf
        while gain > _LEAST_GAIN:
            prior = best.fitter.prior
            changed = {part: getattr(prior.strengths, part) * factor for part in parts}
            if not all(_WEAKEST <= rows <= _STRONGEST for rows in changed.values()):
                break
            prior = replace(prior, strengths=replace(prior.strengths, **changed))
            other = attempt(replace(best.fitter, prior=prior))
            if (gain := other.score - best.score) > 0:
                best = other
        if best is not first:
            break
    return best


def _parts(whole: Mixtures) -> list[str]:
    """The strengths that matter to such a mixture."""
    present = {
        "means": whole.d,
        "covariances": whole.d,
        "weights": whole.k - 1,
        "levels": whole.proba.size,
    }
    return [part for part, size in present.items() if size]


def _shifted_priors(plain: Pooled, sample: GroupedRows) -> list[GroupPrior]:
    """Templates for groups that are shifted: from the model of all rows, and from centred rows.

    Where groups lie far apart, the first has spent its components on telling them apart.
    """
    whole, columns = plain.whole, sample.columns
    mean, variance = overall_moments(whole)
    offsets = np.where(columns.weights > 0, columns.means - mean, 0.0)
    spread = np.maximum((offsets**2).mean(axis=0), _LEAST_SHIFT * variance)
    shifts = Shifts((as_matrices(spread) if whole.dense else spread)[None, None], spread)
    rigid = GroupPrior(whole, Strengths.equal(_STRONGEST), shifts)
    priors = [_refined(plain, sample, rigid, whole.repeated(sample.n_groups))]
    numbers = sample.numbers - offsets.T[:, sample.groups]
    if sample.absent is not None:
        numbers[sample.absent] = 0.0
    together = replace(sample, n_groups=1, groups=np.zeros_like(sample.groups), numbers=numbers)
    fits = plain.alone().fit(together)
    if not fits.failed[0]:
        template = fits.mixtures.renumbered(matching_order(fits.mixtures.means, whole))
        rigid = replace(rigid, template=template)
        # Its components need not be those of all rows, so only groups far apart may have it.
        if (centred := _refined(plain, sample, rigid, rigid.start(sample))).largest_shift > 1:
            priors.append(centred)
    return [replace(plain.prior, template=each.template, shifts=each.shifts) for each in priors]


def _refined(plain: Pooled, sample: GroupedRows, prior: GroupPrior, start: Mixtures) -> GroupPrior:
    """EM for the template and the shifts' covariance, if groups differ by their shifts alone."""
    assert prior.shifts is not None
    m_step, mixtures, spread = plain.m_steps[0], start, prior.shifts.spread
    for _ in range(_TEMPLATE_STEPS):
        centred = plain.e_step.statistics(sample, mixtures).centred()
        shifts, doubts = prior.shift(centred)
        template, _ = m_step.update(_without_shifts(centred, shifts, doubts, prior), prior.template)
        between = _shifts_covariance(shifts[:, 0], doubts, template)
        prior = replace(prior, template=template, shifts=Shifts(between, spread))
        mixtures = replace(template.repeated(sample.n_groups), means=template.means + shifts)
    return prior


def _without_shifts(
    centred: GroupStatistics, shifts: FloatArray, doubts: FloatArray, prior: GroupPrior
) -> GroupStatistics:
    """The statistics of all groups as one, once each has been moved back by its shift."""
    template = prior.template
    moved = replace(centred, centre=centred.centre - shifts)
    about = moved.moments.about(np.tile(template.means[0], (len(centred), 1)))
    moved = moved.with_moments(about)
    second = moved.second.sum(axis=0) + np.tensordot(moved.weight.T, doubts[:, 0], 1)
    return replace(
        GroupStatistics.zeros(template),
        weight=moved.weight.sum(axis=0, keepdims=True),
        first=moved.first.sum(axis=0, keepdims=True),
        second=second[None],
        counts=moved.counts.sum(axis=0, keepdims=True),
    )


def _shifts_covariance(shifts: FloatArray, doubts: FloatArray, template: Mixtures) -> FloatArray:
    """With as much of the correlations as the number of groups can support."""
    n_groups, d = shifts.shape
    least = _LEAST_SHIFT * template.variances.min(axis=1, keepdims=True)
    variances = (shifts**2).mean(axis=0) + diagonals(doubts).mean(axis=0, keepdims=True) + least
    if not template.dense:
        return variances
    covariance = shifts.T @ shifts / n_groups + doubts.mean(axis=0, keepdims=True)
    trust = n_groups / (n_groups + d)
    return trust * covariance * (1 - np.eye(d)) + as_matrices(variances)
