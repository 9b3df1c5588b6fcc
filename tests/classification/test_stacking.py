import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import log_softmax

from daskgmm._classification.stacking import HeldOut, evidence


def held_out(seed, n=4000):
    """Models that are right but overconfident, pure noise, and the reverse of the truth."""
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(3, n))
    classes = (scores + rng.gumbel(size=scores.shape)).argmax(axis=0)
    models = [3 * scores, rng.normal(size=scores.shape), -scores + rng.normal(size=scores.shape)]
    weights = rng.uniform(0.5, 1.5, n)
    return HeldOut(np.array(list(map(evidence, models))), classes, weights, np.ones(3, bool))


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_stack_has_the_least_log_loss_that_scipy_finds(seed):
    rows = held_out(seed)

    def loss(x):
        log_proba = log_softmax(np.tensordot(x[:3], rows.evidence, 1) + x[3:, None], axis=0)
        return -np.average(np.choose(rows.classes, log_proba), weights=rows.weights)

    best = minimize(loss, np.zeros(6), bounds=[(0, None)] * 3 + [(None, None)] * 3)
    stack = rows.fit()
    assert rows.loss(stack) == pytest.approx(loss(np.append(stack.weights, stack.biases)))
    assert rows.loss(stack) == pytest.approx(best.fun, abs=2e-4)
    assert stack.weights.min() >= 0


def test_models_that_add_nothing_are_dropped():
    rows = held_out(4)
    kept, stack = rows.pruned(rows.fit(), [0, 1, 2], rows.loss(rows.fit()) + 0.002)
    assert kept == [0]
    assert_allclose(stack.weights, [1 / 3], atol=0.03)
