"""Compares mixtures that a start proposes. Every such choice is made here, in the same way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from daskgmm._components.statistics import DegenerateError
from daskgmm._em.accelerate import Ascent, finish_all
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._em.sharing import SampleFit
from daskgmm._model.mixture import Mixture
from daskgmm._summaries.sample import Sample

# A proposal is built only when its turn comes, since large mixtures would fill the memory together.
Proposal: TypeAlias = Callable[[], Mixture]

TRIAL_STEPS = 3  # of EM, before two mixtures are compared
LONG_TRIAL_STEPS = 6  # on a small table, or where a mixture must first adapt to a change
ROUND_STEPS = 20  # a partition, or a round of splitting and merging, costs about this many steps
TRIAL_TOL = 1e-4  # a smaller gain in log-likelihood per row ends a trial, and wins none
FINE_TOL = 1e-6  # and a smaller one is not worth any step, however cheap
PATIENCE = 2  # a search by moves ends when this many in a row have failed


class Trial(NamedTuple):
    place: int  # of its proposal in the list
    mixture: Mixture
    objective: float  # per row, less what clusters with few rows have gained by chance


def tried(effort: Effort, batch: Sample, start: Mixture, steps: int) -> Trial:
    """A mixture after a few steps of EM on the batch."""
    return likeliest(effort, batch, [lambda: start], steps)


def likeliest(effort: Effort, batch: Sample, proposals: Sequence[Proposal], steps: int) -> Trial:
    """The best proposal after a few steps of EM. Of equally good ones, it is the first."""
    m_step, n_rows, best = MStep(effort.model), batch.counts.sum(), None
    fit = SampleFit(m_step, batch, effort.k, rough=True)
    at_once = len(proposals) if fit.can_share else 1
    for first in range(0, len(proposals), at_once):
        ascents = {}
        for place in range(first, first + at_once):
            with suppress(DegenerateError):
                start = fit.evaluate(proposals[place]())
                ascents[place] = Ascent(start, TRIAL_TOL, steps)
        ends = finish_all([fit] * len(ascents), list(ascents.values()))
        for place, end in zip(ascents, ends, strict=True):
            if end is None:
                continue
            chance = effort.overfit(end.mixture.weights * n_rows).sum() / n_rows
            if best is None or end.objective - chance > best.objective + FINE_TOL:
                best = Trial(place, end.mixture, end.objective - chance)
    if best is None:
        raise DegenerateError
    return best
