"""What to fit to which rows, and what came of it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from daskgmm._em.m_step import MStep
from daskgmm._model.mixture import Mixture
from daskgmm._model.values import ModelStatistics
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray


class Start(ABC):
    """Where a run begins. It has two stages, so that a search can drop it after the cheap one."""

    k: int
    given = False  # by the user; the first scan then scores it as it is, and its order is kept
    seeks_far_rows = False  # whether components may be moved to rows that none explains
    adequate = False  # whether a test has shown that its mixture already describes the rows
    n_rows = 0  # in the last batch that it has improved its mixture on

    @abstractmethod
    def initialize(self, m_step: MStep) -> Mixture:
        """A first mixture, quickly."""

    def improve(self, m_step: MStep, mixture: Mixture) -> Mixture:
        """Leave a poor local optimum, if this start knows how."""
        return mixture

    def persevere(self, m_step: MStep, mixture: Mixture) -> Mixture:
        """Searches much longer than `improve` does, from a mixture that has converged."""
        return mixture

    def release(self) -> None:  # noqa: B027
        """Let go of any rows, before the scans need the memory."""


@dataclass(frozen=True)
class Candidate:
    """One run of EM. Restarts are candidates with the same `key`."""

    m_step: MStep
    start: Start

    @property
    def key(self) -> tuple[int, str]:
        return self.start.k, self.m_step.model.name


@dataclass(frozen=True)
class FitSpec:
    """Fit each candidate to the rows that `summary` describes, and keep the best."""

    summary: DataSummary
    candidates: Sequence[Candidate]
    seed: int
    tol: float | None = None  # log-likelihood per row; None follows the fit's own sampling noise
    max_iter: int = 500
    accelerate: bool = True
    criterion: str | None = None  # that ranks the candidates; None is their objective
    previous_bound: float = -math.inf  # of the fit that a warm start continues


@dataclass(frozen=True)
class CandidateScore:
    """What a search keeps of a candidate."""

    cost: float  # in log-likelihood per row
    figures: Mapping[str, float]  # `log_likelihood` and the criteria
    converged: bool
    note: str


@dataclass(frozen=True)
class FitResult:
    """The best candidate's fit."""

    summary: DataSummary
    m_step: MStep
    mixture: Mixture
    statistics: ModelStatistics | None  # of the last scan, if there was one
    lower_bounds: Sequence[float]  # one for each scan
    converged: bool
    n_passes: int  # over the table so far, for all specs together
    scores: Mapping[tuple[int, str], CandidateScore] = field(default_factory=dict)  # by key

    @property
    def weights(self) -> FloatArray:
        return self.m_step.weights(self.mixture)

    @property
    def defects(self) -> list[str]:
        """What a user should know about collapsed components."""
        return self.m_step.defects(self.mixture, self.summary)

    def with_mixture(self, mixture: Mixture) -> FitResult:
        """With an edited mixture. `fit.rescored` then brings its figures up to date."""
        return replace(self, mixture=mixture[mixture.ascending()], statistics=None)
