"""The sweeps that use float32, to screen or roughly, against SciPy in float64."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial import KDTree
from scipy.special import logsumexp, softmax

from daskgmm._kernels.compiled import rough, screening
from daskgmm._kernels.compiled.job import Job
from daskgmm._kernels.launch import Kernel
from daskgmm._kernels.levels import Lookup, padded
from daskgmm._types import Rows
from tests.helpers import with_holes
from tests.kernels.kernel_truth import FORMS, Gaussians, moments

SCREENED = ["full", "diag", "spherical"]


@contextmanager
def screen_forced():
    """Screen every row, however little that pays."""
    real = screening.Costs.limits
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(screening, "_LEAST_ROWS", 0)
        patch.setattr(screening, "_LEAST_COST", 0)
        patch.setattr(screening, "_LEAST_COST_OF_ONE", 0)
        patch.setattr(
            screening.Costs, "limits", lambda *given: real(*given)._replace(most_spent=np.inf)
        )
        yield


@pytest.fixture
def stops(monkeypatch):
    """The rows at which screened sweeps ended."""
    real, found = Job.run, []

    def watched(*arguments):
        stop, kept = real(*arguments)
        found.append(stop)
        return stop, kept

    monkeypatch.setattr(Job, "run", watched)
    return found


def check(mixture, X, weights=None):
    kernel, rows, joint = mixture.kernel(), Rows(X, weights), mixture.log_joint(X)
    weights = rows.explicit_weights()
    density, resp = logsumexp(joint, axis=1), softmax(joint, axis=1)

    swept = kernel(rows, moments=True, proba=True)

    assert (swept.labels == joint.argmax(axis=1)).all()
    assert (kernel.labels(rows) == swept.labels).all()
    assert_allclose(swept.log_density, density, rtol=1e-12, atol=2e-10)
    assert_allclose(swept.proba, resp * weights[:, None], rtol=0, atol=2e-10)
    assert_allclose(swept.log_likelihood, weights @ density, rtol=1e-10)
    assert_allclose(swept.entropy, -weights @ np.log(resp.max(axis=1)), rtol=1e-9, atol=1e-8)
    # Sums are compared in each component's own units.
    spread = np.sqrt(mixture.covariances.diagonal(axis1=1, axis2=2))
    squares = spread[:, :, None] * spread[:, None] if mixture.name == "full" else spread**2
    expected = moments(mixture.name, X, resp * weights[:, None], mixture.means)
    for ours, theirs, unit in zip(swept[2:5], expected, (1, spread, squares), strict=True):
        assert_allclose(ours / unit, theirs / unit, rtol=1e-9, atol=1e-9 * len(X))


@pytest.mark.parametrize("name", SCREENED)
@given(
    n=st.sampled_from([1, 31, 33, 97, 289, 600]),
    d=st.sampled_from([1, 3, 4, 9, 13, 30]),
    k=st.sampled_from([1, 2, 7, 40]),
    gap=st.sampled_from([0.1, 2, 20]),
    order=st.sampled_from("CF"),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_screened_sweep(name, n, d, k, gap, order, dtype):
    rng = np.random.default_rng((n, d, k))
    mixture = Gaussians.random(rng, name, k, d, gap)
    with screen_forced():
        check(mixture, np.asarray(mixture.draw(rng, n), dtype, order=order), rng.random(n))


def timestamps(mixture, rng):
    mixture.means[:, 0] += 1.7e9


def far_groups(mixture, rng):
    """Neighbours overlap, at every distance from the origin that float32 can or cannot resolve."""
    mixture.means += np.repeat(10.0 ** np.arange(3, 13), 4)[:, None] * rng.normal(size=12)


def tiny_variances(mixture, rng):
    mixture.covariances[::2] *= 1e-14
    mixture.means[::2] = mixture.means[:2].repeat(10, axis=0) + rng.normal(0, 1e-7, (20, 12))


def mixed_scales(mixture, rng):
    units = 10.0 ** rng.uniform(-60, 60, 1 if mixture.name == "spherical" else 12)
    mixture.means *= units
    mixture.covariances *= np.outer(units, units)


def beyond_float32(mixture, rng):
    mixture.covariances[:5] *= 1e90
    mixture.covariances[5:10] *= 1e-90
    mixture.means[5:10] *= 1e-45


def dead_and_light(mixture, rng):
    mixture.log_weights[::3], mixture.log_weights[1::3] = -np.inf, -700


def twins(mixture, rng):
    for array in mixture.log_weights, mixture.means, mixture.covariances:
        array[20:] = array[:20]


@pytest.mark.parametrize("name", SCREENED)
@pytest.mark.parametrize(
    "spoil",
    [timestamps, far_groups, tiny_variances, mixed_scales, beyond_float32, dead_and_light, twins],
)
def test_hard_mixtures(name, spoil):
    rng = np.random.default_rng(0)
    mixture = Gaussians.random(rng, name, 40, 12)
    spoil(mixture, rng)
    with screen_forced():
        check(mixture, mixture.draw(rng, 500))


@pytest.mark.parametrize("name", SCREENED)
def test_wild_rows(name):
    rng = np.random.default_rng(0)
    mixture = Gaussians.random(rng, name, 40, 12, gap=3)
    X = mixture.draw(rng, 300)
    X[::3] *= 10.0 ** np.linspace(1, 60, 100)[:, None]
    with screen_forced():
        check(mixture, X)


@pytest.mark.parametrize("name", SCREENED)
def test_the_screen_is_used_while_it_pays(name, stops):
    rng = np.random.default_rng(0)
    mixture = Gaussians.random(rng, name, 100, 32, gap=4)
    mixture.means[20:], mixture.covariances[20:] = 0.01 * mixture.means[20:], np.eye(32)
    X = mixture.draw(rng, 14_000)
    crowded = np.linalg.norm(X, axis=1) < 14
    check(mixture, X[~crowded])
    assert stops[-1] == (~crowded).sum()
    stops.clear()
    mixture.kernel()(Rows(X[crowded]), moments=True)
    assert stops == [32]
    check(mixture, np.r_[X[~crowded][:20], X[crowded][:2500]])  # begun with a screen, ended without


def marginals(mixture, X):
    """(n, k) log joint densities of the values that each row has."""
    joint = np.empty((len(X), len(mixture.means)))
    for row, x in enumerate(X):
        has = ~np.isnan(x)
        covariances = mixture.covariances[:, has][:, :, has]
        sds = np.sqrt(covariances.diagonal(axis1=1, axis2=2))
        roots = np.linalg.cholesky(covariances / sds[:, None] / sds[:, :, None])
        white = np.linalg.solve(roots, ((x - mixture.means)[:, has] / sds)[..., None])[..., 0]
        log_sds = np.log(roots.diagonal(axis1=1, axis2=2) * sds * np.sqrt(2 * np.pi))
        joint[row] = mixture.log_weights - (log_sds + white**2 / 2).sum(axis=1)
    return joint


def random_lookup(rng, n, k):
    """Two categorical columns and offsets, and the (n, k) terms that they add."""
    log_proba = np.log(rng.dirichlet(np.full(4, 0.2), (k, 2)).reshape(k, 8) + 1e-30)
    codes = with_holes(rng.integers(4, size=(n, 2)) + np.array([0, 4]), 0.1)
    offsets = np.where(rng.random((n, k)) < 0.2, -np.inf, rng.normal(0, 30, (n, k)))
    offsets[:, 0] = 0.0
    indicators = (codes[:, :, None] == np.arange(8)).sum(axis=1)
    lookup = Lookup.of(codes, padded(log_proba), counted=True)._replace(offsets=offsets)
    return lookup, indicators, indicators @ log_proba.T + offsets


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("share", [0, 0.03, 0.4])
@pytest.mark.parametrize("d", [5, 33])
def test_levels_offsets_and_missing_values_change_no_result_of_a_screen(name, share, d):
    rng = np.random.default_rng(d)
    mixture = Gaussians.random(rng, name, 21, d)
    X, weights = with_holes(mixture.draw(rng, 330), share), rng.random(330) + 0.1
    lookup, indicators, terms = random_lookup(rng, 330, 21)
    joint = marginals(mixture, X) + terms
    resp, rows = softmax(joint, axis=1) * weights[:, None], Rows(X, weights, share > 0)

    with screen_forced():
        swept = mixture.kernel()(rows, moments=True, proba=True, lookup=lookup)

    assert (swept.labels == joint.argmax(axis=1)).all()
    assert_allclose(swept.log_density, logsumexp(joint, axis=1), rtol=0, atol=2e-10)
    assert_allclose(swept.proba, resp, rtol=0, atol=2e-10)
    assert_allclose(lookup.tables.counts[:-1, :21], indicators.T @ resp, atol=1e-8)
    assert_allclose(swept.weight, resp.sum(axis=0), atol=1e-8)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("k", [3, 300])
def test_levels_without_numbers(name, k):
    rng, form = np.random.default_rng(k), FORMS[name]
    shape = {"full": (k, 0, 0), "tied": (1, 0, 0), "diag": (k, 0), "spherical": (k, 1)}[name]
    kernel = Kernel(form, np.zeros(k), np.empty((k, 0)), np.ones(shape))
    lookup, indicators, terms = random_lookup(rng, 500, k)
    with screen_forced():
        swept = kernel(Rows(np.empty((500, 0))), moments=True, scores=True, lookup=lookup)
    assert_allclose(swept.log_density, logsumexp(terms, axis=1), atol=1e-11)
    assert_allclose(lookup.tables.counts[:-1, :k], indicators.T @ softmax(terms, axis=1), atol=1e-9)


@pytest.mark.parametrize("name", SCREENED)
@pytest.mark.parametrize("spoil", [timestamps, far_groups, mixed_scales, dead_and_light, twins])
def test_hard_mixtures_with_missing_values(name, spoil, monkeypatch):
    monkeypatch.setattr(screening, "_LEAST_MISSING_FEATURES", 0)
    monkeypatch.setattr(screening, "_MOST_PASSING", 1.0)
    rng = np.random.default_rng(5)
    mixture = Gaussians.random(rng, name, 40, 12)
    spoil(mixture, rng)
    X = with_holes(mixture.draw(rng, 120), 0.2)
    X[:10] *= 10.0 ** np.linspace(1, 60, 10)[:, None]
    joint = marginals(mixture, X)
    swept = mixture.kernel()(Rows(X, None, True), scores=True)
    assert (swept.labels[10:] == joint[10:].argmax(axis=1)).all()
    assert_allclose(swept.log_density, logsumexp(joint, axis=1), rtol=1e-11, atol=2e-10)


@pytest.mark.parametrize("name", SCREENED)
def test_levels_and_missing_values_are_screened(name, monkeypatch):
    """No more than a tenth of the pairs may pass the screen and then be dropped."""
    rng, n, k, screened = np.random.default_rng(6), 6000, 100, []
    mixture = Gaussians.random(rng, name, k, 48, gap=6)
    rows, real = Rows(with_holes(mixture.draw(rng, n), 0.02), None, True), Job.run

    def strict(job, sweep, model, screen, batch, limits, first_row):
        limits = limits._replace(most_wasted=min(limits.most_wasted, k / 10))
        stop, kept = real(job, sweep, model, screen, batch, limits, first_row)
        screened.append(stop - first_row if len(screen.gains) else 0)
        return stop, kept

    monkeypatch.setattr(Job, "run", strict)
    lookup = random_lookup(rng, n, k)[0]._replace(offsets=np.empty((0, 0)))
    mixture.kernel()(rows, moments=True, lookup=lookup)
    assert sum(screened) == n


@pytest.mark.parametrize("name", ["full", "diag"])
def test_rows_that_share_a_pattern_sum_as_they_do_alone(name):
    rng = np.random.default_rng(7)
    mixture = Gaussians.random(rng, name, 5, 18)
    X, kernel = mixture.draw(rng, 150), mixture.kernel()
    X[:100, 3:12], X[60:140, 0] = np.nan, np.nan
    together = kernel(Rows(X, None, True), moments=True, impute=True)
    alone = [kernel(Rows(x[None], None, True), moments=True, impute=True) for x in X]
    assert_allclose(together.second, sum(each.second for each in alone), atol=1e-9)
    assert_allclose(together.imputed, [each.imputed[0] for each in alone], atol=1e-9)


def test_small_models_never_compile_the_screen(stops):
    rng = np.random.default_rng(0)
    mixture = Gaussians.random(rng, "full", 8, 8, gap=20)
    mixture.kernel()(Rows(mixture.draw(rng, 50_000)), moments=True)
    assert not stops


@pytest.mark.parametrize("name", FORMS)
def test_rough_is_near(name):
    rng = np.random.default_rng(0)
    mixture = Gaussians.random(rng, name, 40, 12)
    X = mixture.draw(rng, 500)
    joint = mixture.log_joint(X)
    with screen_forced():
        swept = mixture.kernel()(Rows(X), moments=True, proba=True, rough=True)
    assert_allclose(swept.log_density, logsumexp(joint, axis=1), rtol=0, atol=0.01)
    assert_allclose(swept.proba, softmax(joint, axis=1), rtol=0, atol=0.01)
    expected = moments(name, X, swept.proba, mixture.means)
    for ours, theirs in zip(swept[2:5], expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-3)


def sweep_roughly(mixture, X, weights=None):
    """Checks a rough sweep with no screen, and tells whether float32 served."""
    kernel, rows, joint = mixture.kernel(), Rows(X, weights), mixture.log_joint(X)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rough, "_LEAST_CELLS", 0)
        patch.setattr(rough, "_LEAST_ROWS_A_FEATURE", 0)
        patch.setattr(screening, "_LEAST_ROWS", np.inf)
        swept = kernel(rows, moments=True, proba=True, rough=True)
    weights, resp = rows.explicit_weights(), softmax(joint, axis=1)
    assert_allclose(swept.log_density, logsumexp(joint, axis=1), rtol=1e-5, atol=0.01)
    assert_allclose(swept.proba / weights[:, None], resp, rtol=0, atol=0.01)
    assert_allclose(swept.log_likelihood, weights @ swept.log_density, rtol=1e-5)
    expected = moments(mixture.name, X, swept.proba, mixture.means)
    for ours, theirs in zip(swept[2:5], expected, strict=True):
        assert_allclose(ours, theirs, rtol=0, atol=1e-4 * abs(theirs).max())
    return not np.array_equal(swept.log_density, kernel(rows, scores=True).log_density)


@pytest.mark.parametrize("name", SCREENED)
@given(
    n=st.sampled_from([1, 15, 63, 64, 65, 512, 513, 1100]),
    d=st.integers(1, 40),
    k=st.integers(1, 7),
    gap=st.sampled_from([1, 10]),
)
def test_float32_sweep(name, n, d, k, gap):
    rng = np.random.default_rng((n, d, k))
    mixture = Gaussians.random(rng, name, k, d, gap)
    timestamps(mixture, rng)
    assert sweep_roughly(mixture, mixture.draw(rng, n), rng.random(n) + 0.1)


@pytest.mark.parametrize("name", SCREENED)
def test_float32_gives_way_where_it_is_too_coarse(name):
    rng = np.random.default_rng(0)
    for spoil in far_groups, tiny_variances, mixed_scales, beyond_float32:
        mixture = Gaussians.random(rng, name, 40, 12)
        spoil(mixture, rng)
        assert not sweep_roughly(mixture, mixture.draw(rng, 200))
    mixture = Gaussians.random(rng, name, 40, 12)
    dead_and_light(mixture, rng)
    X = mixture.draw(rng, 200)
    assert sweep_roughly(mixture, X)
    assert not sweep_roughly(mixture, X, np.full(200, 1e-40))
    X[7] = 1e30
    assert not sweep_roughly(mixture, X)


def test_float32_keeps_a_far_row_of_small_weight():
    rng = np.random.default_rng(8)
    mixture = Gaussians.random(rng, "full", 12, 16, gap=4)
    X, weights = mixture.draw(rng, 500), np.ones(500)
    X[9], weights[9] = 3000.0, 1e-6
    assert sweep_roughly(mixture, X, weights)


def test_float32_gives_way_to_nearly_collinear_features():
    rng = np.random.default_rng(0)
    mixture = Gaussians("full", np.zeros(1), np.zeros((1, 3)), 1 + 1e-7 * np.eye(3)[None])
    assert not sweep_roughly(mixture, mixture.draw(rng, 200))


def peak_bytes(job):
    job()  # compiles
    tracemalloc.start()
    try:
        return job(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["diag", "tied"])
def test_ten_thousand_components_need_no_matrix_of_pairs(name):
    rng, k, d = np.random.default_rng(0), 10_000, 32
    means = rng.normal(0, 6, (k, d))
    X = rng.normal(means[rng.integers(k, size=3000)])
    factors = np.ones((k, d)) if name == "diag" else np.eye(d)[None]
    kernel = Kernel(FORMS[name], np.zeros(k), means, factors)
    swept, peak = peak_bytes(lambda: kernel(Rows(X), moments=True, scores=True))
    assert (swept.labels[::30] == KDTree(means).query(X[::30])[1]).all()
    assert_allclose(swept.weight, np.bincount(swept.labels, minlength=k), atol=1e-6)
    assert peak < 8 * k * len(X) / 8


def test_wide_models_are_not_copied_often():
    rng, k, d = np.random.default_rng(0), 4, 1000
    factors, means = np.tile(np.eye(d), (k, 1, 1)), rng.normal(size=(k, d))
    rows = Rows(rng.normal(means[rng.integers(k, size=400)]))
    _, peak = peak_bytes(
        lambda: Kernel(FORMS["full"], np.zeros(k), means, factors)(rows, moments=True)
    )
    assert peak < 3 * factors.nbytes
