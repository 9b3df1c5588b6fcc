"""The automatic start, by way of a family's relatives.

Merging small cells is the dear part of a start, and a constraint such as equal volumes misleads it.
So a constrained family begins where its relatives do, which a search finds once for all candidates.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from daskgmm._em.accelerate import Iterate, squarem
from daskgmm._em.e_step import Responsibilities, responsibility_matrix
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._families.family import DegenerateError, Family
from daskgmm._families.mixture import Mixture
from daskgmm._starts.automatic import Automatic

_TOL = 1e-4  # nats a row
_ADAPTING_STEPS = 3  # of EM, in which a relative's start gets used to the constraint
_JUDGING_STEPS = 18  # before two starts are compared; fewer favour the one that is quicker to rise


@dataclass
class Related(Automatic):
    def initialize(self, m_step: MStep) -> Mixture:
        if self.k == 1 or not (relatives := m_step.family.relatives()):
            return self._own_start(m_step.family)
        starts = self._adopted(m_step.family, relatives) or [self._own_start(m_step.family)]
        return self._best(MStep(m_step.family), starts, _ADAPTING_STEPS)

    def improve(self, m_step: MStep, mixture: Mixture) -> Mixture:
        """Where it is cheap, the family first gets a start of its own too."""
        family = m_step.family
        if self.k > 1 and family.relatives() and self._is_cheap(family):
            starts = [mixture, *self._adopted(family, family.relatives())]
            with suppress(DegenerateError):
                starts.append(self._own_start(family))
            mixture = self._best(MStep(family), starts, _JUDGING_STEPS)
        return super().improve(m_step, mixture)

    def _own_start(self, family: Family) -> Mixture:
        known, key = self.partitioner.starts, (self.k, family.name)
        start = known.get(key) or super().initialize(MStep(family))
        if self._is_cheap(family):  # large ones would fill the memory
            known[key] = start
        return start

    def _adopted(self, family: Family, relatives: Iterable[Family]) -> list[Mixture]:
        """This family's M-step on the responsibilities that each relative starts with."""
        batch, starts = self.partitioner.batch, []
        for relative in relatives:
            with suppress(DegenerateError):
                density = self._own_start(relative).density
                resp, shape = Responsibilities.of(density, batch), (self.k, len(batch))
                matrix = responsibility_matrix(resp.components, resp.rows, resp.weights, shape)
                starts.append(MStep(family).update_from(density.impute(batch.rows), matrix))
        return starts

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
