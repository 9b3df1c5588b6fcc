"""The automatic start, by way of a family's relatives.

Merging small cells is the dear part of a start, and a constraint such as equal volumes misleads it.
So a constrained family begins where its relatives do, which a search finds once for all candidates.
With too few rows for their many columns, components begin where simpler ones do.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from daskgmm._em.accelerate import Iterate, squarem
from daskgmm._em.e_step import Responsibilities, responsibility_matrix
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._families.covariance import DIAGONAL
from daskgmm._families.family import DegenerateError, Family
from daskgmm._families.gaussian import Gaussian
from daskgmm._families.mixture import Mixture
from daskgmm._families.tabular import for_encoding
from daskgmm._starts.automatic import Automatic, judged
from daskgmm._starts.principal import MOST_AXES

_TOL = 1e-4  # nats a row
_ADAPTING_STEPS = 3  # of EM, in which a relative's start gets used to the constraint
_JUDGING_STEPS = 18  # before two starts are compared; fewer favour the one that is quicker to rise
_FEW_JUDGING_ROWS = 100  # as for 20 columns: with fewer, chance gains too little to mislead


@dataclass
class Related(Automatic):
    def initialize(self, m_step: MStep) -> Mixture:
        if self._is_thin(m_step.family):
            return self._by_simpler_models(m_step.family)
        if self.k == 1 or not (relatives := m_step.family.relatives()):
            return self._own_start(m_step.family)
        starts = self._adopted(m_step.family, relatives) or [self._own_start(m_step.family)]
        return self._best(MStep(m_step.family), starts, _ADAPTING_STEPS)

    def improve(self, m_step: MStep, mixture: Mixture) -> Mixture:
        """Where it is cheap, the family first gets a start of its own too."""
        family = m_step.family
        if self._is_thin(family):
            return mixture
        if self.k > 1 and family.relatives() and self._is_cheap(family):
            starts = [mixture, *self._adopted(family, family.relatives())]
            with suppress(DegenerateError):
                starts.append(self._own_start(family))
            mixture = self._best(MStep(family), starts, _JUDGING_STEPS)
        return super().improve(m_step, mixture)

    def _is_thin(self, family: Family) -> bool:
        """Whether components would fit any rows of the batch so well that none can be judged."""
        effort = Effort(family, self.k, self.partitioner.summary.d)
        rows = self.partitioner.batch.counts.sum() / self.k
        return self.k > 1 and effort.judging_rows > max(rows, _FEW_JUDGING_ROWS)

    def _by_simpler_models(self, family: Family) -> Mixture:
        """From diagonal components, or from a mixture on the principal axes if that is likelier."""
        partitioner, summary = self.partitioner, self.partitioner.summary
        diagonal = for_encoding(Gaussian(DIAGONAL), summary.encoding)
        m_step = MStep(diagonal.regularized(summary, self.k, "auto"))
        # Only the clusters carry over, so the best of near-equal diagonal optima is no better.
        own = Automatic(self.k, partitioner, frugal=True)
        start = self._converted(family, own.improve(m_step, own.initialize(m_step)))
        if self.k > MOST_AXES:
            return start
        effort, labels = self._effort(MStep(family)), partitioner.on_principal_axes(self.k)
        with suppress(DegenerateError):
            starts = start, partitioner.mixture(MStep(family), labels, self.k)
            start = max(starts, key=lambda one: judged(effort, partitioner.batch, one, 0).objective)
        return start

    def _own_start(self, family: Family) -> Mixture:
        known, key = self.partitioner.starts, (self.k, family.name)
        start = known.get(key) or super().initialize(MStep(family))
        if self._is_cheap(family):  # large ones would fill the memory
            known[key] = start
        return start

    def _adopted(self, family: Family, relatives: Iterable[Family]) -> list[Mixture]:
        starts = []
        for relative in relatives:
            with suppress(DegenerateError):
                starts.append(self._converted(family, self._own_start(relative)))
        return starts

    def _converted(self, family: Family, start: Mixture) -> Mixture:
        """This family's M-step on another's responsibilities."""
        batch, density = self.partitioner.batch, start.density
        resp, shape = Responsibilities.of(density, batch), (self.k, len(batch))
        matrix = responsibility_matrix(resp.components, resp.rows, resp.weights, shape)
        return MStep(family).update_from(density.impute(batch.rows), matrix)

    def _best(self, m_step: MStep, starts: Iterable[Mixture], steps: int) -> Mixture:
        trials: list[Iterate] = []
        for start in starts:
            with suppress(DegenerateError):
                trials.append(squarem(m_step, self.partitioner.batch, start, _TOL, steps, True))
        if not trials:
            raise DegenerateError
        return max(trials, key=lambda trial: round(trial.objective, 7)).mixture

    def _is_cheap(self, family: Family) -> bool:
        effort = Effort(family, self.k, self.partitioner.summary.d)
        return effort.cheap_steps(len(self.partitioner.batch)) > 0
