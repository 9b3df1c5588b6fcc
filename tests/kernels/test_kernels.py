"""The compiled kernels against plain NumPy and SciPy, over odd sizes and tile edges."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal

from daskgmm._kernels.launch import Kernel, weighted_moments
from daskgmm._types import Rows
from tests.helpers import with_holes
from tests.kernels.kernel_truth import FORMS, Gaussians, in_layout, moments

EDGES = st.sampled_from([1, 2, 7, 8, 9, 31, 32, 33, 255, 256, 257, 513])


@pytest.mark.parametrize("name", FORMS)
@given(n=EDGES, d=st.integers(1, 13), k=st.integers(1, 6), order=st.sampled_from("CF"))
def test_sweep(name, n, d, k, order):
    rng = np.random.default_rng((n, d, k))
    mixture = Gaussians.random(rng, name, k, d)
    X, weights = np.asarray(2 * rng.normal(size=(n, d)), order=order), rng.random(n)
    X.flags.writeable = False
    components = map(multivariate_normal, mixture.means, mixture.covariances)
    joint = np.column_stack([each.logpdf(X) for each in components]) + mixture.log_weights
    resp, centred = softmax(joint, axis=1) * weights[:, None], X[:, None] - mixture.means

    swept = mixture.kernel()(Rows(X, weights), moments=True, proba=True)

    assert_allclose(swept.log_density, logsumexp(joint, axis=1), rtol=1e-13)
    assert_allclose(swept.proba, resp, rtol=1e-11, atol=1e-200)
    assert (swept.labels == joint.argmax(axis=1)).all()
    assert_allclose(swept.log_likelihood, weights @ logsumexp(joint, axis=1), rtol=1e-13)
    assert_allclose(
        swept.entropy, -weights @ np.log(softmax(joint, axis=1).max(axis=1)), atol=1e-11
    )
    assert_allclose(swept.weight, resp.sum(axis=0), rtol=1e-12)
    assert_allclose(swept.first, np.einsum("nk,nkd->kd", resp, centred), atol=1e-10)
    scatters = np.einsum("nk,nkd,nke->kde", resp, centred, centred)
    assert_allclose(swept.second, in_layout(name, scatters), atol=1e-10)


@pytest.mark.parametrize("name", FORMS)
@given(n=EDGES, d=st.integers(1, 7), k=st.integers(1, 3), share=st.sampled_from([0.05, 0.5]))
def test_sweep_with_missing_values(name, n, d, k, share):
    rng = np.random.default_rng((n, d, k))
    mixture = Gaussians.random(rng, name, k, d)
    X = with_holes(rng.normal(size=(n, d)), share)
    joint, entropy = np.zeros((n, k)), np.zeros((n, k))
    filled, doubts = np.repeat(X[:, None], k, axis=1), np.zeros((n, k, d, d))
    for row, j in np.ndindex(n, k):
        m, o, cov = np.isnan(X[row]), ~np.isnan(X[row]), mixture.covariances[j]
        gap, inverse = (X[row] - mixture.means[j])[o], np.linalg.inv(cov[o][:, o])
        joint[row, j] = (np.linalg.slogdet(inverse / (2 * np.pi))[1] - gap @ inverse @ gap) / 2
        filled[row, j, m] = mixture.means[j, m] + cov[m][:, o] @ inverse @ gap
        left = cov[m][:, m] - cov[m][:, o] @ inverse @ cov[o][:, m]
        doubts[row, j][np.ix_(m, m)] = left
        entropy[row, j] = np.linalg.slogdet(2 * np.pi * np.e * left)[1] / 2
    joint += mixture.log_weights
    resp, centred = softmax(joint, axis=1), filled - mixture.means

    swept = mixture.kernel()(Rows(X, None, True), moments=True, proba=True, impute=True)

    assert_allclose(swept.log_density, logsumexp(joint, axis=1), atol=1e-11)
    assert_allclose(swept.proba, resp, atol=1e-11)
    assert_allclose(swept.missing_entropy, (resp * entropy).sum(axis=1), atol=1e-11)
    assert_allclose(swept.imputed, np.einsum("nk,nkd->nd", resp, filled), atol=1e-11)
    scatters = np.einsum("nk,nkde->kde", resp, doubts + centred[..., None] * centred[:, :, None])
    assert_allclose(swept.second, in_layout(name, scatters), atol=1e-9)
    weighted = mixture.kernel()(Rows(X, rng.random(n) + 0.1, True), scores=True).missing_entropy
    assert_allclose(weighted, swept.missing_entropy, atol=1e-11)


@given(n=EDGES, d=st.integers(13, 21), gap=st.sampled_from([2, 4, 50]), unit=st.integers(-30, 30))
def test_negligible_rows_change_no_sum(n, d, gap, unit):
    """Not even those of a component that has no row of its own, whatever the weights' unit."""
    rng = np.random.default_rng((n, d))
    means, covariances = gap * rng.normal(size=(6, d)), np.array([np.eye(d)] * 6)
    X, weights = rng.normal(means[rng.integers(5, size=n)]), 10.0 ** (unit + rng.normal(size=n))
    centred = X[:, None] - means
    resp = softmax(-0.5 * (centred**2).sum(axis=2), axis=1) * weights[:, None]
    kernel = Gaussians("full", np.zeros(6), means, covariances).kernel()

    swept = kernel(Rows(X, weights), moments=True, proba=True)

    assert_allclose(swept.proba, resp, rtol=1e-10, atol=1e-170)
    for j in np.flatnonzero(resp.sum(axis=0) > 1e-150):
        shares = resp[:, j] / resp[:, j].sum()
        assert_allclose(swept.first[j] / swept.weight[j], shares @ centred[:, j], atol=1e-11)
        scatter = shares * centred[:, j].T @ centred[:, j]
        assert_allclose(swept.second[j] / swept.weight[j], scatter, atol=1e-10)


@pytest.mark.parametrize("name", FORMS)
def test_clusters_far_apart_keep_their_variance(name):
    noise = np.random.default_rng(0).normal(size=(2, 500, 2))
    means = np.array([[0.0, 0.0], [1e8, 1e8]])
    kernel = Gaussians(name, np.zeros(2), means, np.array([np.eye(2)] * 2)).kernel()
    swept = kernel(Rows((noise + means[:, None]).reshape(-1, 2)), moments=True)
    assert_allclose(swept.second, in_layout(name, noise.mT @ noise), atol=1e-4)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("share", [0, 0.4])
@pytest.mark.parametrize("dead", [0, 1, 2])
def test_a_component_of_no_weight_gets_no_row(name, share, dead):
    rng = np.random.default_rng(0)
    mixture = Gaussians.random(rng, name, 3, 5, gap=100)
    rows, live = Rows(with_holes(mixture.draw(rng, 99), share), None, share > 0), np.r_[:3] != dead
    rest = Gaussians(
        name, mixture.log_weights[live], mixture.means[live], mixture.covariances[live]
    )
    mixture.log_weights[dead] = -np.inf

    swept, expected = (
        each.kernel()(rows, moments=True, proba=True, impute=True) for each in (mixture, rest)
    )

    assert not (swept.proba[:, dead].any() or swept.weight[dead] or swept.first[dead].any())
    assert (swept.labels == np.flatnonzero(live)[expected.labels]).all()
    for name in "log_density", "missing_entropy":
        assert_allclose(getattr(swept, name), getattr(expected, name), equal_nan=False)
    assert_allclose(swept.imputed, expected.imputed, equal_nan=False)
    assert_allclose(swept.second.sum(axis=0), expected.second.sum(axis=0), equal_nan=False)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("share", [0, 0.2])
def test_float32_rows_give_the_bits_of_their_float64_copy(name, share):
    rng = np.random.default_rng(0)
    kernel = Gaussians.random(rng, name, 3, 5).kernel()
    X = with_holes(rng.normal(size=(300, 5)), share).astype(np.float32)
    narrow, wide = (
        kernel(Rows(each, None, share > 0), moments=True, proba=True)
        for each in (X, X.astype(float))
    )
    assert all(map(np.array_equal, narrow, wide))


@pytest.mark.parametrize("name", FORMS)
def test_shapes_are_checked(name):
    mixture = Gaussians.random(np.random.default_rng(0), name, 3, 2)
    form, constants, means, factors = mixture.arguments()
    kernel, X = mixture.kernel(), np.zeros((5, 2))
    for call, message in [
        (lambda: Kernel(9, constants, means, factors), "no form 9"),
        (lambda: Kernel(form, constants[:2], means, factors), r"3 means.*constants.*\(2,\)"),
        (lambda: Kernel(form, constants, means[0], factors), r"means must.*\(2,\)"),
        (lambda: Kernel(form, constants, means, factors[1:]), "factors of shape"),
        (lambda: Kernel(form, constants - np.inf, means, factors), "weight of 0"),
        (lambda: kernel(Rows(X.T)), r"2 features.*\(2, 5\)"),
        (lambda: kernel(Rows(X, np.ones(4))), r"5 rows.*\(4,\)"),
        (lambda: weighted_moments(form, X, csr_array((3, 6)), means), r"\(3, 5\).*\(3, 6\)"),
        (lambda: weighted_moments(form, X, csr_array((5, 3)).T, means), "not CSC"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("name", FORMS)
@given(n=EDGES, d=st.integers(1, 13), k=st.integers(1, 6), share=st.sampled_from([0, 0.1, 1]))
def test_weighted_moments(name, n, d, k, share):
    """The smaller cases take all components together, and the larger ones one at a time."""
    rng = np.random.default_rng((n, d, k))
    X, centres = 1e9 + rng.normal(size=(n, d)), 1e9 + rng.normal(size=(k, d))
    resp = rng.random((n, k)) * (rng.random((n, k)) < share)
    found = weighted_moments(FORMS[name], X, csr_array(resp.T), centres)
    for ours, expected in zip(found, moments(name, X, resp, centres), strict=True):
        assert_allclose(ours, expected, atol=1e-10)


def test_narrow_vectors_without_fused_multiply_add():
    """The generic target has the other vector size, and none of this processor's extensions."""
    screen = Path(__file__).with_name("test_kernel_screen.py")
    tests = (
        f"{__file__}::test_sweep",
        f"{screen}::test_screened_sweep",
        f"{screen}::test_float32_sweep",
    )
    command = [sys.executable, "-m", "pytest", "-n0", *tests]
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_OPT": "0"}  # it compiles sooner
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
