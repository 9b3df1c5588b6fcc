"""A start for a mixture that is to find an anomalous group.

The likeliest fit often splits the normal rows instead. So one component starts from the rows that
score worst, for several guesses at their share, and the one that gathers most anomaly is kept.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from daskgmm._fit.accelerate import climb
from daskgmm._fit.kmeans import kmeans, one_hot
from daskgmm._fit.rules import Rule
from daskgmm._fit.sketchpad import Sketchpad
from daskgmm._fit.start import Start
from daskgmm._model.covariance import DegenerateError
from daskgmm._model.density import Mixture
from daskgmm._types import FloatArray, Rows

_SHARES = (0.025, 0.05, 0.125, 0.25, 0.4, 0.5, 0.65, 0.8)  # of `most`


@dataclass
class GroupStart(Start):
    k: int
    score: Callable[[Rows], FloatArray]
    most: float  # the largest share of the weight that the group may have

    def sketch(self, rule: Rule, pad: Sketchpad) -> Mixture:
        small, plain = pad.small, Rule(rule.structure, rule.floor)
        scores = self.score(small.rows)
        order = np.argsort(scores, kind="stable")
        below = np.empty(len(small))
        below[order] = np.cumsum(small.weights[order]) / small.weight
        # Above 0 for the rows that could be in the group, and bounded, so that no stray decides.
        anomaly = np.clip(scores[order][np.argmax(below[order] >= self.most)] - scores, -20, 20)
        tried = []
        for share in _SHARES:
            worst = below <= max(share * self.most, below.min())
            labels = np.full(len(small), self.k - 1)
            normal = pad.view("scaled")[~worst], small.weights[~worst]
            labels[~worst] = kmeans(*normal, self.k - 1, pad.rng("normal rows"), 20)
            with suppress(DegenerateError):
                start = pad.mixture(plain, one_hot(labels, self.k))
                mixture = climb(plain, small, start, 1e-5, 90).mixture
                members = small.responsibilities(mixture.density)[-1] * small.weights
                tried.append((mixture.weights[-1] <= self.most, members @ anomaly, mixture))
        if not tried:
            raise DegenerateError
        best = max(tried, key=lambda trial: trial[:2])[2]
        return rule.update(small.totals(best.density).moments)
