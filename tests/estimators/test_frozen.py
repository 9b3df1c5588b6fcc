"""`frozen` keeps some parameters, and fits the others as well as those allow."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.optimize import minimize

import daskgmm
from benchmarks.data import blobs
from daskgmm import GaussianMixture
from tests.helpers import chunked

X, _ = blobs(31, (500, 300, 400), [[9, 0], [0, 0], [3, 8]])
MEANS = np.array([[9.1, 0.3], [0.7, -0.1], [3.3, 7.7]])
WEIGHTS = np.array([0.3, 0.1, 0.6])
PRECISIONS = np.array([[[0.7, 0.1], [0.1, 1.3]]] * 3)
GIVEN = {"weights_init": WEIGHTS, "means_init": MEANS, "precisions_init": PRECISIONS}


def test_the_free_parameters_are_the_likeliest_given_the_frozen_ones():
    x = blobs(32, (600, 400), [[0], [2.5]], [[1], [1.5]])[0]
    given = {"means_init": [[0.3], [2]], "precisions_init": [[[1]], [[0.3]]]}
    model = GaussianMixture(2, frozen={"means": [0], "covariances": [1]}, tol=1e-12, **given)

    def cost(free):
        weight, sd, mean = free
        density = weight * stats.norm.pdf(x, 0.3, sd) + (1 - weight) * stats.norm.pdf(
            x, mean, 0.3**-0.5
        )
        return -np.log(density).sum()

    best = minimize(cost, [0.5, 1, 2], method="Nelder-Mead", options={"xatol": 1e-7}).x
    model.fit(chunked(x, 300))
    found = model.weights_[0], model.covariances_[0, 0, 0] ** 0.5, model.means_[1, 0]
    assert_allclose(found, best, rtol=1e-4)
    assert model.bic(x) == pytest.approx(2 * cost(best) + 3 * np.log(1000))


@pytest.mark.parametrize("which", [True, [0, 2]])
@pytest.mark.parametrize(
    ("kind", "name", "given"),
    [
        ("weights", "weights_", WEIGHTS),
        ("means", "means_", MEANS),
        ("covariances", "precisions_", PRECISIONS),
    ],
)
def test_a_frozen_value_keeps_its_bits_and_its_number(kind, name, given, which, tmp_path):
    model = GaussianMixture(3, frozen={kind: which}, **GIVEN).fit(X)
    kept = slice(None) if which is True else which
    assert_array_equal(getattr(model, name)[kept], given[kept])
    assert model.weights_.sum() == pytest.approx(1)
    assert kind == "means" or abs(model.means_[1]).max() < 0.2
    model.save(tmp_path / "model")
    later = (
        daskgmm.load(tmp_path / "model")
        .partial_fit(X + 0.5)
        .set_params(warm_start=True)
        .fit(X - 0.5)
    )
    assert_allclose(getattr(later, name)[kept], given[kept], rtol=1e-14)


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical", "VEV", "factor"])
@pytest.mark.parametrize("kind", ["means", "covariances", "weights"])
def test_fitted_values_stay_under_warm_start_and_partial_fit(kind, covariance_type):
    model = GaussianMixture(3, covariance_type=covariance_type, random_state=33).fit(X)
    names = {"means": "means_", "weights": "weights_"}
    names["covariances"] = "uniquenesses_" if covariance_type == "factor" else "covariances_"
    before = {each: getattr(model, name).copy() for each, name in names.items()}
    model.set_params(frozen={kind: True}, warm_start=True).fit(X[:700] * 1.1).partial_fit(
        X[700:] + 0.2
    )
    for each, name in names.items():
        assert np.array_equal(getattr(model, name), before[each]) == (each == kind)


def test_frozen_weights_alone_go_to_the_clusters_of_their_size():
    model = GaussianMixture(
        3, weights_init=[0.25, 0.42, 0.33], frozen={"weights": True}, random_state=34
    )
    assert_allclose(model.fit(X).means_, [[0, 0], [9, 0], [3, 8]], atol=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": {"means": True}}, '"means".*means_init'),
        ({"frozen": {"covariances": [1]}, "means_init": MEANS}, '"covariances".*precisions_init'),
        ({"frozen": {"mean": True}}, "'mean'"),
        ({"frozen": {"means": [3]}, **GIVEN}, "from 0 to 2"),
        ({"frozen": {"covariances": [0]}, "covariance_type": "tied"}, "'tied'.*share"),
        ({"frozen": {"covariances": [0]}, "covariance_type": "VEV", **GIVEN}, "'VEV'.*share"),
        ({"frozen": {"weights": True}, "noise": True, **GIVEN}, "noise"),
    ],
)
def test_what_cannot_be_frozen_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        GaussianMixture(3, **options).fit(X)
