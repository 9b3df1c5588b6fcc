"""mclust's 14 covariance models."""

import dask
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm, null_space
from scipy.optimize import minimize
from scipy.stats import multivariate_normal
from sklearn.datasets import load_iris

import daskgmm
from daskgmm import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch
from daskgmm._components.gaussian.decomposition import Decomposition
from tests.helpers import assert_same_fit, chunked, counted, frame, with_holes

IRIS, SPECIES = load_iris(return_X_y=True)
# mclust 6.0.0 on iris with k = 2: the log-likelihood and the number of parameters.
MCLUST = {
    "EII": (-536.6527, 10),
    "VII": (-478.5591, 11),
    "EEI": (-488.9148, 13),
    "VEI": (-443.0667, 14),
    "EVI": (-463.5690, 16),
    "VVI": (-386.1853, 17),
    "EEE": (-296.4476, 19),
    "VEE": (-278.0572, 20),
    "EVE": (-273.4962, 22),
    "VVE": (-244.9697, 23),
    "EEV": (-259.6669, 25),
    "VEV": (-215.7260, 26),
    "EVV": (-259.0164, 28),
    "VVV": (-214.3547, 29),
}
SAME = {"VVV": "full", "EEE": "tied", "VVI": "diag", "VII": "spherical"}
CONSTRAINED = [name for name in MCLUST if name not in SAME]


def matrices(model):
    (k, d), covariances = model.means_.shape, model.covariances_
    if model.covariance_type.endswith("I"):
        return covariances.reshape(k, -1, 1) * np.eye(d)
    return np.broadcast_to(covariances, (k, d, d))


def assert_constrained(name, covariances, rtol=1e-7):
    volume, shape, orientation = name
    variances, axes = np.linalg.eigh(covariances)
    if orientation != "V":
        common = axes[0] if orientation == "E" else np.eye(len(axes[0]))
        turned = common.T @ covariances @ common
        variances = turned.diagonal(axis1=1, axis2=2)
        correlations = turned / np.sqrt(variances[:, None] * variances[:, :, None])
        assert abs(correlations - np.eye(len(common))).max() < rtol
    volumes = np.exp(np.log(variances).mean(axis=1))
    shapes = variances / volumes[:, None]
    if volume == "E":
        assert_allclose(volumes, volumes[0], rtol=rtol)
    if shape != "V":
        assert_allclose(shapes / (shapes[0] if shape == "E" else 1), 1, rtol=rtol)


def cost(covariances, own, shares):
    traces = np.trace(np.linalg.solve(covariances, own), axis1=1, axis2=2)
    return shares @ (np.linalg.slogdet(covariances)[1] + traces)


def random_covariances(rng, k, d):
    roots = rng.normal(size=(k, d, d + 3)) * rng.lognormal(size=(k, 1, 1))
    return roots @ roots.mT, rng.dirichlet(np.full(k, 5))


@pytest.mark.parametrize("name", MCLUST)
def test_it_is_as_likely_as_mclust_with_as_many_parameters(name):
    model = GaussianMixture(2, covariance_type=name, random_state=0).fit(IRIS)
    pairs = zip(model.means_, matrices(model), strict=True)
    total = np.log(model.weights_ @ [multivariate_normal(*each).pdf(IRIS) for each in pairs]).sum()
    assert total >= MCLUST[name][0] - 0.01
    assert model.aic(IRIS) == pytest.approx(-2 * total + 2 * MCLUST[name][1])
    assert_constrained(name, matrices(model))


@pytest.mark.parametrize("name", ["VEE", "EVE", "VVE", "EEV", "VEV", "EVV"])
def test_the_m_step_reaches_what_a_general_optimiser_does(name):
    k, d = 3, 3
    own, shares = random_covariances(np.random.default_rng(1), k, d)

    def covariances(free):
        parts = zip(np.split(free.reshape(k, -1), [1, 1 + d], axis=1), name, strict=True)
        volume, shape, angles = (part[[0] * k] if kind == "E" else part for part, kind in parts)
        skew = np.zeros((k, d, d))
        skew[:, *np.triu_indices(d, 1)] = angles
        axes = expm(skew - skew.mT)
        variances = np.exp(volume + shape - shape.mean(axis=1, keepdims=True))
        return axes * variances[:, None] @ axes.mT

    best = minimize(lambda free: cost(covariances(free), own, shares), np.zeros(k * 7)).fun
    found = own
    for _ in range(30):
        found = Decomposition(*name).impose(shares, own, found)
    assert cost(found, own, shares) <= best + 1e-7


@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(1, 7))
def test_an_m_step_keeps_the_constraint_and_never_loses(seed, k, d):
    rng = np.random.default_rng(seed)
    for name in "VEE", "EVE", "VVE", "EEV", "VEV", "EVV":
        other, shares = random_covariances(rng, k, d)
        own, parts = random_covariances(rng, k, d)[0], Decomposition(*name)
        found = parts.impose(shares, other, other)
        for _ in range(3):
            start, found = found, parts.impose(shares, own, found)
            assert cost(found, own, shares) <= cost(start, own, shares) + 1e-9
        assert_constrained(name, found)


@pytest.mark.parametrize("name", CONSTRAINED)
def test_the_likelihood_never_falls_with_holes(name):
    options = {"accelerate": False, "init_params": "random", "missing": "marginalize"}
    X = with_holes(frame()[0].to_numpy()[::3], 0.1)
    model = GaussianMixture(3, covariance_type=name, tol=1e-5, random_state=0, **options).fit(X)
    assert np.diff(model.lower_bounds_).min() > -1e-9
    assert_constrained(name, matrices(model))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CONSTRAINED)
def test_the_floor_keeps_the_constraint(name):
    flag, total, constant = SPECIES == 0, IRIS.sum(axis=1), np.ones(150)
    X = np.column_stack([IRIS, flag, total, constant])
    X = np.vstack([X, X[[0, 0, 0]] * [9, 9, 9, 9, 1, 9, 1]])
    model = GaussianMixture(4, covariance_type=name, random_state=0).fit(X)
    assert np.isfinite(model.score(X))
    # The constraint holds where the rows vary. In the other directions all components are alike.
    covariances, still = matrices(model), null_space(X - X.mean(axis=0), rcond=1e-9)
    if name.endswith("I"):
        still = np.eye(7)[:, -1:]
    if name.endswith("II"):
        return assert_constrained(name, covariances, rtol=1e-4)
    varying = np.eye(7)[:, :-1] if name.endswith("I") else null_space(still.T)
    assert_constrained(name, varying.T @ covariances @ varying, rtol=1e-4)
    across = still.T @ covariances @ still
    assert_allclose(across, np.broadcast_to(across[0], across.shape), rtol=1e-3, atol=1e-10)


@pytest.mark.parametrize("name", ["VEE", "EVE", "VVE", "EEV", "VEV", "EVV"])
def test_one_component_is_the_sample_covariance_in_any_units(name):
    X = IRIS * [1e-6, 1e6, 1, 1e3]
    model = GaussianMixture(covariance_type=name, reg_covar=0).fit(X)
    assert_allclose(model.covariances_[0], np.cov(X.T, bias=True), rtol=1e-6)


@pytest.mark.parametrize("name", CONSTRAINED)
def test_streams_files_and_scikit_learn(name, tmp_path):
    model = GaussianMixture(2, covariance_type=name, random_state=0).partial_fit(IRIS[::2])
    model.save(tmp_path / "model")
    before = model.score(IRIS)
    loaded = daskgmm.load(tmp_path / "model").partial_fit(IRIS[1::2])
    assert_same_fit(model.partial_fit(IRIS[1::2]), loaded)
    assert_constrained(name, matrices(model))
    assert model.score(IRIS) > before
    twin = model.to_sklearn()
    nearest = "spherical" if name == "EII" else "diag" if name.endswith("I") else "full"
    assert twin.covariance_type == nearest
    assert_allclose(twin.score_samples(IRIS), model.score_samples(IRIS))
    rows, labels = model.sample(20_000)
    assert_allclose(np.cov(rows[labels == 1].T), matrices(model)[1], atol=0.03)


@pytest.mark.parametrize("name", ["VEI", "EVE", "VEV"])
def test_weights_count_as_repeated_rows(name):
    counts = np.random.default_rng(0).integers(1, 4, 150)
    model, twin = (GaussianMixture(2, covariance_type=name, random_state=0) for _ in range(2))
    model.fit(chunked(IRIS, 40), sample_weight=chunked(counts, 40))
    assert_same_fit(model, twin.fit(IRIS.repeat(counts, axis=0)), 1e-5)


@pytest.mark.parametrize("kind", [GaussianMixture, BayesianGaussianMixture])
@pytest.mark.parametrize("name", SAME)
def test_four_models_are_scikit_learns_types(name, kind):
    one, other = (kind(3, covariance_type=each, random_state=0) for each in (name, SAME[name]))
    assert_array_equal(one.fit(IRIS).covariances_, other.fit(IRIS).covariances_)
    assert_allclose(one.to_sklearn().score(IRIS), other.score(IRIS))


@pytest.mark.parametrize("name", CONSTRAINED)
def test_the_bayesian_mixture_refuses_the_others_before_any_scan(name):
    table, reads = counted(frame()[0])
    with pytest.raises(ValueError, match=f"covariance_type.*{name}"):
        BayesianGaussianMixture(2, covariance_type=name).fit(table)
    assert reads == []


def test_a_search_of_all_finds_mclusts_choice_on_iris():
    search = GaussianMixtureSearch(range(1, 5), covariance_type="all", random_state=0).fit(IRIS)
    assert list(search.results_["covariance_type"].unique()) == list(MCLUST)
    assert search.best_estimator_.covariance_type == "VEV"
    assert search.bic(IRIS) <= 561.73


def test_templates_take_them():
    model = daskgmm.GMMClassifier(mixture=GaussianMixture(2, covariance_type="VEV"), random_state=1)
    assert model.fit(IRIS, SPECIES).score(IRIS, SPECIES) > 0.96
    assert_constrained("VEV", matrices(model.gmms_[1]))
    detector = daskgmm.GMMOutlierDetector(covariance_type="EEV", random_state=0).fit(IRIS)
    assert detector.predict([[9, 1, 1, 5], IRIS[0]]).tolist() == [-1, 1]
    splitter = daskgmm.GMMFeatureSplitter(2, covariance_type="EVE", random_state=0)
    assert 1.9 < splitter.fit(IRIS[:, [2]]).cut_points_[0][0] < 3.3


def test_a_cluster_gives_the_same_bits(client):
    X, model = chunked(IRIS, 40), GaussianMixture(3, covariance_type="VVE", random_state=0)
    remote = model.fit(X).covariances_
    with dask.config.set(scheduler="sync"):
        assert_array_equal(model.fit(X).covariances_, remote)
