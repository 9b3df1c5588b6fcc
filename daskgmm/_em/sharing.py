"""Steps of EM for several small mixtures, which share each NumPy call.

A step on a small table costs little more than Python's overhead. So the clusters of the mixtures
are laid end to end along one batch axis. Each component already treats all of its clusters at once,
and only the softmax is taken for each mixture apart.

Trial starts and a search's candidates have the same rows. Split columns and classes have rows and
priors of their own, which then get that axis too. The classifier's folds have the same rows with
other weights, and the detector's mixtures share each of its folds.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

from daskgmm._components.prior import Prior
from daskgmm._em.e_step import EStep
from daskgmm._em.iterate import Iterate, evaluate, plain_steps
from daskgmm._em.m_step import MStep
from daskgmm._em.spec import FitResult
from daskgmm._kernels.softmax import softmax
from daskgmm._model.density import SMALL_WORK, Density
from daskgmm._model.mixture import Mixture, log
from daskgmm._model.values import ModelStatistics
from daskgmm._summaries.sample import Sample
from daskgmm._types import FloatArray, Rows


class SampleFit(NamedTuple):
    """A fit of k clusters to a sample."""

    m_step: MStep
    sample: Sample
    k: int
    rough: bool = False  # whether a step of its own may have low precision

    def evaluate(self, mixture: Mixture) -> Iterate:
        return evaluate(self.m_step, self.sample, mixture, self.rough)

    @property
    def can_share(self) -> bool:
        """Whether the work is small, and the M-step treats each cluster by itself."""
        model, rows = self.m_step.model, self.sample.rows
        plain = not (model.background or model.rare or rows.has_missing) and rows.offsets is None
        separable = self.m_step.is_separable and all(each.is_separable for each in model.components)
        # One column is binned, so its sample is small however large the table.
        small = model.small or (model.d == 1 and len(rows) * self.k <= SMALL_WORK)
        return bool(small) and plain and separable

    @property
    def kind(self) -> Hashable:
        """Fits can share steps if they agree in this. Only numbers can be each fit's own."""
        model = self.m_step.model
        rows = model.d if model.encoding.is_plain else id(self.sample)
        return model.name, rows, model.prior.kind


def sharing_groups(fits: Sequence[SampleFit]) -> Iterator[list[int]]:
    """The places of fits that should share their steps. Each is in one list, maybe alone."""
    by_kind: dict[Hashable, list[int]] = {}
    for place, fit in enumerate(fits):
        by_kind.setdefault(fit.kind if fit.can_share else place, []).append(place)
    for places in by_kind.values():
        group: list[int] = []
        k = 0
        # Samples are padded to the longest, so like lengths go together.
        for place in sorted(places, key=lambda place: len(fits[place].sample)):
            fit = fits[place]
            k += fit.k
            if group and k * fit.sample.values.size > 2 * SMALL_WORK:  # it would leave the cache
                yield group
                group, k = [], fit.k
            group.append(place)
        yield group


class SharedSteps:
    """Fits of one kind, with what stays the same in all their steps."""

    def __init__(self, fits: Sequence[SampleFit]) -> None:
        self.fits = fits
        ks, samples = [each.k for each in fits], [each.sample for each in fits]
        self._clusters = [slice(*ends) for ends in pairwise(accumulate(ks, initial=0))]
        prior = Prior.joined([each.m_step.model.prior for each in fits], self._clusters)
        self._m_step = MStep(replace(fits[0].m_step.model, prior=prior))
        self._totals = np.array([sample.weight for sample in samples])
        self._cluster_totals = self._totals.repeat(ks)
        self._rows, self._weights = _joined_rows(samples, ks)
        # Neighbours with the same k also share the softmax.
        self._alike = [list(places) for _, places in groupby(range(len(ks)), ks.__getitem__)]

    def step(self, statistics: ModelStatistics) -> list[Iterate]:
        """The M-step and the next E-step of each fit, from their joined statistics."""
        joined = self._m_step.update(statistics)
        statistics, per_row = self._e_step(joined)
        triples = zip(self._apart(joined), self._clusters, per_row.T.tolist(), strict=True)
        return [Iterate(mixture, statistics[own], *figures) for mixture, own, figures in triples]

    def plain_steps(self, statistics: ModelStatistics, n_steps: int) -> list[Mixture]:
        """The M-step on the fits' joined statistics, and then some steps of plain EM."""
        for _ in range(n_steps):
            statistics = self._e_step(self._m_step.update(statistics))[0]
        return self._apart(self._m_step.update(statistics))

    def _e_step(self, joined: Mixture) -> tuple[ModelStatistics, FloatArray]:
        """All clusters' statistics, and (2, fits): each fit's mean log density and mean entropy."""
        density = Density(joined.model, log(joined.sizes / self._cluster_totals), joined.parameters)
        resp = density.log_joint(self._rows)
        sums = np.hstack([self._softmax(resp, places) for places in self._alike])
        if joined.model.encoding.log_scaled:
            sums[0] += self._weights @ density.log_jacobian(self._rows)
        return density.statistics_given(self._rows, resp), sums / self._totals

    def _apart(self, joined: Mixture) -> list[Mixture]:
        return [
            Mixture(fit.m_step.model, joined.sizes[own], joined.parameters[own])
            for fit, own in zip(self.fits, self._clusters, strict=True)
        ]

    def _softmax(self, joint: FloatArray, places: Sequence[int]) -> FloatArray:
        """In place. It returns (2, fits): each one's sums of log densities and of entropies."""
        own = joint[self._clusters[places[0]].start : self._clusters[places[-1]].stop]
        weights = self._weights[places[0] : places[-1] + 1]
        by_row = softmax(own.reshape(len(places), -1, own.shape[1]).swapaxes(0, 1), weights)[:2]
        return np.vecdot(by_row, weights)


def refitted(results: Sequence[FitResult], sample: Sample, n_steps: int) -> list[Mixture]:
    """Fitted mixtures after some steps of plain EM on another sample, such as a fold."""
    fits = [SampleFit(each.m_step, sample, each.mixture.k) for each in results]
    mixtures = [each.mixture for each in results]
    for places in sharing_groups(fits):
        known = [own for at in places if (own := results[at].statistics) is not None]
        if len(known) == len(places) > 1:
            shared = SharedSteps([fits[at] for at in places])
            found = shared.plain_steps(ModelStatistics.concatenate(known), n_steps)
        else:
            found = [plain_steps(fits[at].m_step, sample, mixtures[at], n_steps) for at in places]
        for at, mixture in zip(places, found, strict=True):
            mixtures[at] = mixture
    return mixtures


def statistics_of_folds(
    fit: SampleFit, mixture: Mixture, kept: FloatArray
) -> list[ModelStatistics]:
    """For each fold, an E-step on the (folds, n) shares of the rows that it has `kept`."""
    sample, density, k = fit.sample, fit.m_step.density(mixture), fit.k
    if not fit.can_share:
        return [EStep(density).on(sample.with_shares(own)).statistics for own in kept]
    resp = (kept * sample.weights)[:, None] * density.responsibilities(sample.rows)
    repeated = density.only(np.tile(np.arange(k), len(kept)))
    statistics = repeated.statistics_given(sample.rows, resp.reshape(-1, len(sample)))
    return [statistics[first : first + k] for first in range(0, k * len(kept), k)]


def _joined_rows(samples: Sequence[Sample], ks: Sequence[int]) -> tuple[Rows, FloatArray]:
    """The rows, which are (clusters, n, d) unless all have the same, and (fits, n) weights.

    A shorter sample is padded with copies of its first row that weigh nothing.
    """
    if all(sample is samples[0] for sample in samples):
        return samples[0].rows, np.tile(samples[0].weights, (len(samples), 1))
    n, d = max(map(len, samples)), samples[0].values.shape[1]
    values, weights = np.empty((len(samples), d, n)), np.zeros((len(samples), n))
    for own, own_weights, sample in zip(values, weights, samples, strict=True):
        own[:, : len(sample)], own[:, len(sample) :] = sample.values.T, sample.values[:1].T
        own_weights[: len(sample)] = sample.weights
    return Rows(values.repeat(ks, axis=0).mT), weights
