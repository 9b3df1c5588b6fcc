"""Compares mixtures that a start proposes. Every such choice is made here, in the same way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from daskgmm._components.statistics import DegenerateError
from daskgmm._em.accelerate import squarem
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._model.mixture import Mixture
from daskgmm._summaries.sample import Sample

# A proposal is built only when its turn comes, since large mixtures would fill the memory together.
Proposal: TypeAlias = Callable[[], Mixture]

TRIAL_TOL = 1e-4  # a smaller gain in log-likelihood per row ends a trial, and wins none
SAME_OPTIMUM = 5e-4  # trials that end this close in log-likelihood per row have found one optimum
_TIE = 1e-7  # a smaller lead is rounding, which must not decide between two proposals


class Trial(NamedTuple):
    place: int  # of its proposal in the list
    mixture: Mixture
    objective: float  # per row, less what clusters with few rows have gained by chance


def tried(effort: Effort, batch: Sample, start: Mixture, steps: int, place: int = 0) -> Trial:
    """A mixture after a few steps of EM on the batch."""
    found = squarem(MStep(effort.model), batch, start, TRIAL_TOL, steps, rough=True)
    n_rows = batch.counts.sum()
    chance = effort.overfit(found.mixture.weights * n_rows).sum() / n_rows
    return Trial(place, found.mixture, found.objective - chance)


def likeliest(
    effort: Effort,
    batch: Sample,
    proposals: Sequence[Proposal],
    steps: int,
    spares: Sequence[Proposal] = (),
    best: Trial | None = None,
) -> Trial:
    """The best proposal, or the `best` so far. `spares` follow until one optimum is found twice."""
    confirmed = False
    for place, proposal in enumerate([*proposals, *spares]):
        if place >= len(proposals) and confirmed:
            break
        with suppress(DegenerateError):
            trial = tried(effort, batch, proposal(), steps, place)
            lead = float("inf") if best is None else trial.objective - best.objective
            confirmed = abs(lead) < SAME_OPTIMUM or (confirmed and lead < 0)
            if lead > _TIE:
                best = trial
    if best is None:
        raise DegenerateError
    return best
