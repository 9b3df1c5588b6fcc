"""The automatic start with a background: the components begin on the rows that lie densest.

A start on all rows would spend components on the noise, and EM rarely takes them back. How much is
noise is not known, so a few shares are tried, and the likeliest start is kept.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgmm._em.m_step import MStep
from daskgmm._families.family import DegenerateError
from daskgmm._families.mixture import Mixture
from daskgmm._families.noise import Noisy
from daskgmm._families.noise_density import NoisyParameters
from daskgmm._starts.partitioner import Partitioner
from daskgmm._starts.related import Related
from daskgmm._types import IntArray

_SHARES = 0.05, 0.25, 0.65, 0.9  # of the rows, left out as noise; each costs a start
_LEAST_SHARE = 0.01  # that the background begins with
_JUDGING_STEPS = 9  # of EM, in which the share of noise finds its level
# A row's sparseness is its distance to a near neighbour among some landmark rows. More would
# resolve smaller clusters, at a cost in time; a nearer neighbour would be more a matter of chance.
_LANDMARKS, _NEIGHBOUR, _ROWS_AT_ONCE = 1024, 6, 2048


class Trimmer(Partitioner):
    """It also parts the batch without its sparsest rows, for all candidates that have noise."""

    @cached_property
    def trimmed(self) -> dict[float, Partitioner]:
        """By the share of the weight that is left out, from 0 on."""
        order, found = self._densest_first(), dict[float, Partitioner]({0.0: self})
        cumulative = np.cumsum(self.batch.weights[order]) / self.batch.weight
        for share in _SHARES:
            found[share] = Partitioner(self.summary, self.seed, self.size)
            found[share].batch = self.batch[np.sort(order[cumulative <= 1 - share])]
        return found

    def _densest_first(self) -> IntArray:
        batch, points = self.batch, self.view("standard")
        # Rows count by their weights, so a heavy one is its own neighbour many times.
        size = int(min(_LANDMARKS, max(batch.counts.sum(), len(batch))))
        places = (np.arange(size) + 0.5) / size * batch.weight
        landmarks = points[np.searchsorted(np.cumsum(batch.weights), places)]
        norms, nth, squares = (landmarks**2).sum(axis=1), min(_NEIGHBOUR, size - 1), []
        for some in np.array_split(points, len(points) // _ROWS_AT_ONCE + 1):
            nearby = np.partition(norms - 2 * some @ landmarks.T, nth, axis=1)[:, nth]
            squares.append(nearby + (some**2).sum(axis=1))
        return np.argsort(np.concatenate(squares), kind="stable")


@dataclass
class DefaultStart(Related):
    """`Automatic`, by way of any relatives, and on the densest rows if there is a background."""

    def initialize(self, m_step: MStep) -> Mixture:
        family = m_step.family
        if not isinstance(family, Noisy):
            return super().initialize(m_step)
        assert isinstance(self.partitioner, Trimmer)
        starts = []
        for share, partitioner in self.partitioner.trimmed.items():
            if share and len(partitioner.batch) < 2 * self.k:
                break
            with suppress(DegenerateError):
                own = Related(self.k, partitioner).initialize(MStep(family.inner))
                parameters = NoisyParameters(own.parameters, max(share, _LEAST_SHARE))
                starts.append(Mixture(family, own.sizes, parameters))
        return self._best(MStep(family), starts, _JUDGING_STEPS)

    def improve(self, m_step: MStep, mixture: Mixture) -> Mixture:
        """Splitting components leaves the share of noise as it is."""
        if isinstance(m_step.family, Noisy):
            m_step = MStep(replace(m_step.family, assumed=mixture.parameters.noise))
        return super().improve(m_step, mixture)
