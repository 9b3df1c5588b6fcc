"""The sweep over many small mixtures, and the factors of many small matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from daskgmm._kernels.cholesky import factorize
from daskgmm._kernels.grouped import RunComponents, RunResults, Runs, sweep_runs


@pytest.mark.parametrize("height", [3, 1])
def test_the_compiled_sweep_agrees_with_numpy(height):
    rng, (n_runs, k, d, n) = np.random.default_rng(height), (4, 3, 3, 500)
    bounds = np.array([0, 5, 20, 200]), np.array([1, 13, 149, 500])
    runs = Runs(rng.normal(size=(d, n)), rng.integers(5, size=(2, n)), rng.random(n), *bounds)
    shapes = (n_runs, k), (n_runs, k, d), (n_runs, k, height, d), (n_runs, k, 5)
    constants, means, factors, log_proba = (rng.normal(size=shape) for shape in shapes)
    components = RunComponents(constants, means, np.triu(factors), log_proba)
    both = [RunResults(*map(np.zeros, ((n_runs, 2), *shapes, (k, n), n))) for _ in range(2)]
    for results, small in zip(both, (True, False), strict=True):
        sweep_runs(runs, components, results, small)
    for in_numpy, compiled in zip(*both, strict=True):
        assert in_numpy.any()
        assert_allclose(compiled, in_numpy, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("d", [1, 2, 5])
def test_many_small_matrices_are_factorized_together(d):
    roots = np.random.default_rng(d).normal(size=(300, d, d + 3))
    covariances = roots @ roots.mT
    assert_allclose(
        factorize(covariances), np.linalg.inv(np.linalg.cholesky(covariances).mT), atol=1e-12
    )
    covariances[7, -1, -1] = 0
    with pytest.raises(np.linalg.LinAlgError, match="matrix 7"):
        factorize(covariances)
