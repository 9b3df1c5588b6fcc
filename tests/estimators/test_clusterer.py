"""The clusterer as one of the estimators. What it finds is tested in `tests/clustering`."""

import copy

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.cluster.hierarchy import fcluster
from sklearn.datasets import make_moons
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import daskgmm
from daskgmm import GMMClusterer
from tests.helpers import chunked, counted
from tests.tables import customers

VALUES, TRUTH = make_moons(1000, noise=0.06, random_state=0)
MOONS = pd.DataFrame(VALUES, columns=["a", "b"])


@pytest.fixture(scope="module")
def fitted():
    return GMMClusterer(random_state=0).fit(MOONS)


@pytest.fixture
def model(fitted):
    return copy.deepcopy(fitted)


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks():
    check_estimator(GMMClusterer(random_state=0))


@pytest.mark.parametrize("k", [1, 2, 5])
def test_a_cluster_is_a_set_of_components(model, k):
    model.set_n_clusters(k)
    clusters, gmm = model.component_clusters_, model.gmm_
    assert model.n_clusters == model.n_clusters_ == k
    assert adjusted_rand_score(clusters, fcluster(model.linkage_, k, "maxclust")) == 1
    proba = gmm.predict_proba(MOONS) @ np.eye(k)[clusters]
    np.testing.assert_allclose(model.predict_proba(MOONS), proba)
    np.testing.assert_array_equal(model.predict(MOONS), proba.argmax(axis=1))
    np.testing.assert_array_equal(model.labels_, clusters[gmm.predict(MOONS)])
    np.testing.assert_allclose(model.weights_, proba.mean(axis=0), atol=0.005)
    np.testing.assert_array_equal(model.score_samples(MOONS), gmm.score_samples(MOONS))
    assert list(model.transform(MOONS)) == list(model.get_feature_names_out())
    assert model.transform(MOONS).shape == (1000, k + 2)


def test_summary_and_profile_describe_the_rows():
    table, _ = customers(3000)
    model = GMMClusterer(log_features=["spend"], random_state=0).fit(table).set_n_clusters(2)
    summary, rows = model.summary(), table.groupby(model.predict(table))
    assert model.gmm_.n_components > 2
    np.testing.assert_allclose(summary["rows"], rows.size(), rtol=0.02)
    np.testing.assert_allclose(summary["age_mean"], rows["age"].mean(), rtol=0.01)
    np.testing.assert_allclose(summary["age_sd"], rows["age"].std(), rtol=0.03)
    zeros = rows["spend"].agg(lambda own: (own == 0).mean())
    np.testing.assert_allclose(summary["spend_zeros"], zeros, atol=0.01)
    commonest = rows["plan"].agg(lambda own: own.value_counts(normalize=True).max())
    np.testing.assert_allclose(summary["plan_share"], commonest, atol=0.01)
    np.testing.assert_array_equal(model.profile(table, "age")["rows"], rows.size())


def test_sorted_partitions_take_few_passes_and_leave_no_rows(model):
    values, truth = make_moons(60_000, noise=0.06, shuffle=False, random_state=0)
    lazy, reads = counted(pd.DataFrame(values, columns=["a", "b"]))
    model.set_params(cache_size=0).fit(lazy)
    assert len(reads) == model.n_passes_ * lazy.npartitions
    assert model.n_passes_ <= 5
    assert not hasattr(model, "labels_")
    labels = model.predict(lazy)
    assert isinstance(labels, dd.Series)
    assert adjusted_rand_score(truth, labels.compute()) > 0.999


def test_every_scheduler_gives_the_same_model(client):
    lazy = chunked(VALUES, 300)
    found = GMMClusterer(random_state=0).fit(lazy)
    with dask.config.set(scheduler="sync"):
        again = GMMClusterer(random_state=0).fit(lazy)
    np.testing.assert_array_equal(found.linkage_, again.linkage_)
    np.testing.assert_array_equal(found.predict_proba(lazy), again.predict_proba(VALUES))


def test_in_a_dask_ml_pipeline():
    from dask_ml.preprocessing import StandardScaler

    labels = make_pipeline(StandardScaler(), GMMClusterer(random_state=0)).fit_predict(
        chunked(VALUES, 300)
    )
    assert adjusted_rand_score(TRUTH, labels.compute()) == 1


def test_weights_count_as_repeated_rows():
    weights = np.random.default_rng(0).integers(0, 3, len(MOONS))
    weighted = GMMClusterer(random_state=0).fit(MOONS.assign(w=weights), sample_weight="w")
    repeated = GMMClusterer(random_state=0).fit(MOONS.loc[MOONS.index.repeat(weights)])
    np.testing.assert_allclose(weighted.transform(MOONS), repeated.transform(MOONS), atol=1e-6)
    assert len(weighted.labels_) == len(MOONS)


def test_a_saved_model_has_no_labels_and_can_be_cut_finer(tmp_path):
    X = np.random.default_rng(0).normal(np.repeat([[0, 0], [9, 9]], 200, axis=0))
    model = GMMClusterer(random_state=0).fit(X)
    assert model.gmm_.n_components == 2
    model.set_n_clusters(7).save(tmp_path / "model")
    loaded = daskgmm.load(tmp_path / "model")
    assert not hasattr(loaded, "labels_")
    pd.testing.assert_frame_equal(loaded.cuts_, model.cuts_)
    for k in 7, 2, 4:
        expected = model.set_n_clusters(k).transform(X)
        np.testing.assert_array_equal(loaded.set_n_clusters(k).transform(X), expected)
        assert len(set(expected[:, 0])) == k


@pytest.mark.filterwarnings("ignore:.*constant")
@pytest.mark.parametrize("rows", [[[1.0, 2.0]], [[1.0, 2.0]] * 50, [[0.0], [1.0], [5.0]]])
def test_hardly_any_rows_are_one_cluster(rows):
    assert GMMClusterer().fit_predict(np.array(rows)).tolist() == [0] * len(rows)


def test_bad_calls_say_what_to_do_and_change_nothing(model):
    before = model.predict_proba(MOONS)
    for k in 0, 2.5, "auto", 1000:
        with pytest.raises(ValueError, match="whole number from 1 to"):
            model.set_n_clusters(k)
    with pytest.raises(ValueError, match="only 3 distinct"):
        model.set_params(n_clusters=4).fit(MOONS.iloc[[0, 1, 2] * 9])
    with pytest.raises(ValueError, match="limit of 400"):
        model.set_params(n_clusters=401).fit(MOONS)
    with pytest.raises(ValueError, match="min_cluster_size"):
        model.set_params(n_clusters=2, min_cluster_size=0).fit(MOONS)
    np.testing.assert_array_equal(model.predict_proba(MOONS), before)
    with pytest.raises(NotFittedError):
        GMMClusterer().set_n_clusters(2)
