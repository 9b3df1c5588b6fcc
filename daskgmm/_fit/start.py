"""Where a run begins: at given parameters, or as one of scikit-learn's `init_params` says."""

from __future__ import annotations

from dataclasses import dataclass, replace

from daskgmm._fit.kmeans import nearest, one_hot, seed_rows
from daskgmm._fit.rules import Rule
from daskgmm._fit.sketchpad import Sketchpad
from daskgmm._model.density import Mixture
from daskgmm._model.sample import Sample
from daskgmm._types import FloatArray


class Start:
    """A start in two stages, so that a search can drop a candidate after the cheap one."""

    k: int
    given = False  # by the user: the first scan then scores it as it is, and its order stays
    certain = False  # whether a restart would give the same
    repairs = False  # whether `improve` can use rows that the first scan finds

    def sketch(self, rule: Rule, pad: Sketchpad) -> Mixture:
        raise NotImplementedError

    def improve(self, rule: Rule, pad: Sketchpad, sample: Sample, mixture: Mixture) -> Mixture:
        return mixture


@dataclass
class Given(Start):
    mixture: Mixture
    given = certain = True

    def __post_init__(self) -> None:
        self.k = len(self.mixture.sizes)

    def sketch(self, rule: Rule, pad: Sketchpad) -> Mixture:
        return self.mixture


@dataclass
class Classic(Start):
    """One of scikit-learn's four, on the small sample."""

    k: int
    method: str

    def sketch(self, rule: Rule, pad: Sketchpad) -> Mixture:
        k, small, rng = self.k, pad.small, pad.rng(self.method)
        if self.method == "kmeans":
            return pad.mixture(rule, pad.kmeans("raw", k, max_steps=300))
        if self.method == "random":
            resp = rng.random((k, len(small)))
            return pad.mixture(rule, resp / resp.sum(axis=0))
        if self.method == "k-means++":
            rows = seed_rows(pad.view("raw"), small.weights, k, rng)
        else:
            rows = rng.choice(len(small), k, replace=False, p=small.weights / small.weight)
        # A component of one row would be a spike, so each takes the rows nearest to its own.
        start = pad.mixture(rule, one_hot(nearest(pad.view("raw"), pad.view("raw")[rows]), k))
        return replace(start, means=pad.values[rows])


@dataclass
class Partial(Start):
    """Some of the `*_init`. The rest comes from the rows nearest each mean, or from `base`."""

    base: Start
    weights: FloatArray | None
    means: FloatArray | None
    covariances: FloatArray | None
    given = True

    def __post_init__(self) -> None:
        self.k = self.base.k

    def sketch(self, rule: Rule, pad: Sketchpad) -> Mixture:
        if self.means is None:
            start = self.base.sketch(rule, pad)
        else:
            resp = one_hot(nearest(pad.view("scaled"), pad.scaled(self.means)), len(self.means))
            # A mean that is nearest to too few rows starts as wide as all of them.
            lonely = resp @ pad.small.counts < rule.structure.rows_needed(pad.subject.d)
            resp[lonely] += 1 / len(pad.small)
            start = replace(pad.mixture(rule, resp), means=self.means)
        if self.weights is not None:
            start = replace(start, sizes=self.weights)
        return start if self.covariances is None else start.with_covariances(self.covariances)
