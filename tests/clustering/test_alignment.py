"""`align_to` keeps the numbers of segments, and changes nothing else."""

import copy

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_circles
from sklearn.exceptions import NotFittedError
from sklearn.mixture import GaussianMixture as ScikitMixture

import daskgmm
from daskgmm import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch, GMMClusterer
from tests.tables import customers

CENTRES = np.array([[0, 0], [0.5, 10], [1, 20], [12, 10]])
LAST_MONTH = [400, 300, 200, 100]


def month(seed, sizes=LAST_MONTH, centres=CENTRES):
    labels = np.repeat(range(len(sizes)), sizes)
    return pd.DataFrame(np.random.default_rng(seed).normal(centres[labels]), columns=["a", "b"])


@pytest.fixture(scope="module")
def previous():
    return GaussianMixture(4, random_state=0).fit(month(0))


@pytest.mark.parametrize(
    "model",
    [
        GaussianMixture(4),
        GaussianMixture(4, covariance_type="tied", noise=True),
        GaussianMixture(4, covariance_type="factor"),
        GaussianMixture(4, covariance_type="VEV"),
        BayesianGaussianMixture(n_components=7),
        BayesianGaussianMixture(
            n_components=4,
            covariance_type="tied",
            weight_concentration_prior_type="dirichlet_distribution",
        ),
        GaussianMixtureSearch([3, 4, 5], covariance_type="diag"),
        GMMClusterer(),
    ],
)
def test_rows_keep_their_numbers_and_their_probabilities(previous, model, tmp_path):
    X = month(1, LAST_MONTH[::-1], CENTRES * [-1, 1] + [[1, 0], [1, 0], [1, 0], [24, 0]])
    model.set_params(random_state=0).fit(X)
    proba, scores = model.predict_proba(X), model.score_samples(X)
    assert (model.predict(X) == previous.predict(X)).mean() < 0.7
    report = model.align_to(previous)
    assert report["cluster"].tolist() == report["previous"].tolist() == [0, 1, 2, 3]
    assert report["status"].tolist() == ["moved", "matched", "moved", "matched"]
    assert (model.predict(X) == previous.predict(X)).mean() > 0.99
    np.testing.assert_allclose(np.sort(model.predict_proba(X)), np.sort(proba), atol=1e-12)
    np.testing.assert_allclose(model.score_samples(X), scores)
    np.testing.assert_allclose(model.summary()["weight"][:4], [0.1, 0.2, 0.3, 0.4], atol=0.01)
    np.testing.assert_array_equal(getattr(model, "labels_", model.predict(X)), model.predict(X))
    model.save(tmp_path / "model")
    pd.testing.assert_frame_equal(daskgmm.load(tmp_path / "model").transform(X), model.transform(X))
    if isinstance(model, BayesianGaussianMixture):
        twin = model.to_sklearn()
        np.testing.assert_allclose(twin.predict_proba(X), model.predict_proba(X), atol=1e-9)


def test_a_new_segment_takes_no_old_number_however_large(previous):
    X = month(1, [3000, *LAST_MONTH], np.vstack([[-15, 0], CENTRES]))
    model = GaussianMixture(5, random_state=0).fit(X)
    report = model.align_to(previous)
    assert report["status"].tolist() == ["matched"] * 4 + ["appeared"]
    assert model.predict(X).tolist() == np.repeat([4, 0, 1, 2, 3], [3000, *LAST_MONTH]).tolist()


def test_a_vanished_segment_leaves_its_number_to_the_highest(previous):
    model = GMMClusterer(random_state=0).fit(month(1, [400, 0, 200, 100]))
    report = model.align_to(previous)
    assert report["cluster"].tolist() == [0, 1, 2, pd.NA]
    assert report["previous"].tolist() == [0, 3, 2, 1]
    assert report["status"].tolist() == ["matched"] * 3 + ["vanished"]


def test_a_far_segment_is_not_the_one_that_vanished(previous):
    X = month(1, centres=CENTRES + np.array([[0, 0]] * 3 + [[40, 0]]))
    report = GaussianMixture(4, random_state=0).fit(X).align_to(previous)
    assert report["status"].tolist() == ["matched"] * 3 + ["appeared", "vanished"]


def test_rings_with_the_same_mean_keep_their_numbers():
    months = [
        make_circles(n, noise=0.04, factor=0.4, random_state=0) for n in ((600, 300), (300, 600))
    ]
    old, new = (GMMClusterer(random_state=0).fit(X) for X, _ in months)
    assert new.align_to(old)["status"].tolist() == ["matched"] * 2
    np.testing.assert_array_equal(new.labels_, months[1][1])


def test_other_columns_and_levels_and_a_later_partial_fit():
    table, _ = customers(1500)
    old = GaussianMixture(3, log_features=["spend"], random_state=0).fit(table)
    later = customers(1500, seed=1)[0].assign(extra=np.random.default_rng(0).normal(size=1500))
    later["region"] = later["region"].astype(int).mask(later.index < 100, 5).astype("category")
    later = later.assign(
        first=-later["age"] + 9 * later["extra"].sample(frac=1, random_state=0).array
    )
    new = GaussianMixture(3, log_features=["spend"], random_state=0).fit(later[later.columns[::-1]])
    unaligned, before = copy.deepcopy(new), new.predict(later)
    assert set(new.align_to(old)["status"]) == {"matched"}
    assert (
        (before == old.predict(later)).mean()
        < 0.5
        < 0.95
        < (new.predict(later) == old.predict(later)).mean()
    )
    scores = [model.partial_fit(later[:300]).score_samples(later) for model in (new, unaligned)]
    np.testing.assert_allclose(*scores)


def test_bad_calls(previous):
    model = GaussianMixture(2).fit(month(1).set_axis(["x", "y"], axis=1))
    with pytest.raises(ValueError, match="no feature in common"):
        model.align_to(previous)
    with pytest.raises(TypeError, match="from_sklearn"):
        model.align_to(ScikitMixture())
    for unfitted in (model, GMMClusterer()), (GaussianMixtureSearch(), model):
        with pytest.raises(NotFittedError):
            unfitted[0].align_to(unfitted[1])
