"""Combines and calibrates classifiers by their held-out log probabilities.

    log P(class | x) = Σₘ wₘ log Pₘ(class | x) + bias(class) + a constant, with every wₘ ≥ 0.

The weights and biases maximise the likelihood of the held-out rows' classes. A normal prior pulls
them towards a plain average, which matters where those rows are few. For one model this is
temperature scaling.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

from daskgmm._classification.bayes_rule import log_posterior
from daskgmm._kernels.class_scores import log_softmax
from daskgmm._types import BoolArray, FloatArray, IntArray

LOWEST_LOG_PROBA = -25.0  # so that no model alone can rule a class out
# The classes' mixtures are most wrong where they are surest. So they enter a stack a second time,
# cut off here, and their doubts can then count for more than their certainties.
_MODEST_LOG_PROBA = -4.0
MIXTURE_ENTRIES = 2

_WEIGHT_PRECISION = 10.0
_BIAS_PRECISION = 3.0
_ROWS_FOR_A_BIAS = 4  # held out for each class, on average
_MOST_STEPS = 30
_MOST_HALVINGS = 20
_SETTLED = 1e-4  # the gain in log-loss that a Newton step must promise


def evidence(joint: FloatArray, compiled: bool = False) -> FloatArray:
    """What a stack takes of one model's (classes, n) scores."""
    if compiled:
        return log_softmax(joint, LOWEST_LOG_PROBA)
    return log_posterior(joint).clip(min=LOWEST_LOG_PROBA)


def mixture_entries(of_mixtures: FloatArray) -> FloatArray:
    """(2, classes, n): the first entries of every stack, from the evidence of the mixtures."""
    return np.array([of_mixtures, of_mixtures.clip(min=_MODEST_LOG_PROBA)])


@dataclass(frozen=True)
class Stack:
    weights: FloatArray  # (models,)
    biases: FloatArray  # (classes,)


@dataclass(frozen=True)
class HeldOut:
    """What each model said of rows that it was not fitted to."""

    evidence: FloatArray  # (models, classes, n)
    classes: IntArray  # (n,)
    weights: FloatArray  # (n,): they sum to the effective number of rows
    averaged: BoolArray  # (models,): those that the prior averages; it gives the others no weight

    @classmethod
    def of(
        cls, of_mixtures: FloatArray, of_others: Sequence[FloatArray], targets: tuple[Any, Any]
    ) -> HeldOut:
        entries = np.array([*mixture_entries(of_mixtures), *of_others])
        return cls(entries, *targets, averaged=np.arange(len(entries)) != 1)

    def only(self, models: list[int]) -> HeldOut:
        return replace(self, evidence=self.evidence[models], averaged=self.averaged[models])

    def loss(self, stack: Stack) -> float:
        """The mean log-loss."""
        own = self._log_proba(stack)[self.classes, np.arange(len(self.classes))]
        return float(-self.weights @ own / self.weights.sum())

    def fit(self, start: Stack | None = None) -> Stack:
        """By Newton's method. Each step is a least-squares problem with weights of at least 0."""
        m, n_classes, n = self.evidence.shape
        n_biases = n_classes if n >= _ROWS_FOR_A_BIAS * n_classes else 0
        centre = np.append(self.averaged / max(self.averaged.sum(), 1), np.zeros(n_biases))
        precisions = np.repeat([_WEIGHT_PRECISION, _BIAS_PRECISION], [m, n_biases])

        def stack(x: FloatArray) -> Stack:
            return Stack(x[:m], x[m:] if n_biases else np.zeros(n_classes))

        def cost(x: FloatArray) -> float:
            return self.loss(stack(x)) * self.weights.sum() + precisions @ (x - centre) ** 2 / 2

        x = centre / 2 if start is None else np.append(start.weights, start.biases[:n_biases])
        current = cost(x)
        for _ in range(_MOST_STEPS):
            gradient, hessian = self._derivatives(stack(x), n_biases > 0)
            gradient += precisions * (x - centre)
            step = _newton_step(x, gradient, hessian + np.diag(precisions), m)
            if -gradient @ step < _SETTLED * self.weights.sum():
                break
            for _ in range(_MOST_HALVINGS):
                if (reached := cost(x + step)) < current:
                    x, current = x + step, reached
                    break
                step /= 2
        return stack(x)

    def pruned(self, stack: Stack, order: Sequence[int], limit: float) -> tuple[list[int], Stack]:
        """Try to drop the models in this order, and keep the log-loss within the limit.

        Returns those that are kept, and their stack.
        """
        kept = list(range(len(self.evidence)))
        for model in order:
            if not (places := [place for place, other in enumerate(kept) if other != model]):
                break
            others = [kept[place] for place in places]
            fewer, trial = self.only(others), Stack(stack.weights[places], stack.biases)
            if stack.weights[kept.index(model)] > 0:
                trial = fewer.fit(trial)
            if fewer.loss(trial) <= limit:
                kept, stack = others, trial
        return kept, stack

    def _log_proba(self, stack: Stack) -> FloatArray:
        return log_posterior(np.tensordot(stack.weights, self.evidence, 1) + stack.biases[:, None])

    def _derivatives(self, stack: Stack, with_biases: bool) -> tuple[FloatArray, FloatArray]:
        """The gradient and Hessian of the total log-loss, in the weights and then the biases."""
        (m, n_classes, n), proba = self.evidence.shape, np.exp(self._log_proba(stack))
        centred = self.evidence - np.einsum("mcn,cn->mn", self.evidence, proba)[:, None]
        expected = proba * self.weights
        weighted = centred * expected
        gradient = -centred[:, self.classes, np.arange(n)] @ self.weights
        hessian = weighted.reshape(m, -1) @ centred.reshape(m, -1).T
        if not with_biases:
            return gradient, hessian
        totals, mixed = expected.sum(axis=1), weighted.sum(axis=2)
        gradient = np.append(gradient, totals - np.bincount(self.classes, self.weights, n_classes))
        among_biases = np.diag(totals) - expected @ proba.T
        return gradient, np.block([[hessian, mixed], [mixed.T, among_biases]])


def _newton_step(x: FloatArray, gradient: FloatArray, hessian: FloatArray, m: int) -> FloatArray:
    """The minimum of the quadratic model, where the first m entries of x stay at 0 or above."""
    # With the free entries first, the last block of the Cholesky factor has them optimised out.
    order = np.roll(np.arange(len(x)), -m)
    factor, free = np.linalg.cholesky(hessian[np.ix_(order, order)]).T, len(x) - m
    target = factor @ x[order] - solve_triangular(factor, gradient[order], trans="T")
    weights = nnls(factor[free:, free:], target[free:])[0]
    rest = target[:free] - factor[:free, free:] @ weights
    return np.append(weights, solve_triangular(factor[:free, :free], rest)) - x
