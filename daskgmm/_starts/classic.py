# mypy: disable-error-code="attr-defined"
"""Where a run begins: at given parameters, or as one of scikit-learn's `init_params` says."""

from __future__ import annotations

from dataclasses import dataclass, replace

from daskgmm._em.collapse import with_covariances
from daskgmm._em.m_step import MStep
from daskgmm._em.spec import Start
from daskgmm._families.mixture import Mixture
from daskgmm._starts.kmeans import nearest, one_hot, seed_rows
from daskgmm._starts.partitioner import Partitioner
from daskgmm._types import FloatArray


@dataclass
class Given(Start):
    mixture: Mixture
    partitioner: Partitioner
    given = True

    def __post_init__(self) -> None:
        self.k = len(self.mixture.sizes)

    def initialize(self, m_step: MStep) -> Mixture:
        return self.mixture


@dataclass
class Classic(Start):
    """One of scikit-learn's four, on the small sample."""

    k: int
    partitioner: Partitioner
    method: str

    def initialize(self, m_step: MStep) -> Mixture:
        pad = self.partitioner
        k, small, rng = self.k, pad.small, pad.rng(self.method)
        if self.method == "kmeans":
            return pad.mixture(m_step, pad.kmeans("raw", k, max_steps=300))
        if self.method == "random":
            resp = rng.random((k, len(small)))
            return pad.mixture(m_step, resp / resp.sum(axis=0))
        if self.method == "k-means++":
            rows = seed_rows(pad.view("raw"), small.weights, k, rng)
        else:
            rows = rng.choice(len(small), k, replace=False, p=small.weights / small.weight)
        # A component of one row would be a spike, so each takes the rows nearest to its own.
        start = pad.mixture(m_step, one_hot(nearest(pad.view("raw"), pad.view("raw")[rows]), k))
        return _moved(start, pad.values[rows])


@dataclass
class Partial(Start):
    """Some of the `*_init`. The rest comes from the rows nearest each mean, or from `base`."""

    base: Start
    weights: FloatArray | None
    means: FloatArray | None
    covariances: FloatArray | None
    given = True

    def __post_init__(self) -> None:
        self.k, self.partitioner = self.base.k, self.base.partitioner

    def initialize(self, m_step: MStep) -> Mixture:
        pad = self.partitioner
        if self.means is None:
            start = self.base.initialize(m_step)
        else:
            resp = one_hot(nearest(pad.view("scaled"), pad.scaled(self.means)), len(self.means))
            # A mean that is nearest to too few rows starts as wide as all of them.
            lonely = resp @ pad.small.counts < m_step.family.model.rows_needed(pad.summary.d)
            resp[lonely] += 1 / len(pad.small)
            start = _moved(pad.mixture(m_step, resp), self.means)
        if self.weights is not None:
            start = replace(start, sizes=self.weights)
        return start if self.covariances is None else with_covariances(start, self.covariances)


def _moved(mixture: Mixture, means: FloatArray) -> Mixture:
    return replace(mixture, parameters=replace(mixture.parameters, means=means))
