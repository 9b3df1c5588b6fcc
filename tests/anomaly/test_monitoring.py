"""The default detector on rows that it has not seen, and its parameters for that."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

import daskgmm
from benchmarks.data import blobs
from daskgmm import GMMOutlierDetector
from daskgmm._anomaly.groups import lighter_than_the_rest
from tests.helpers import chunked

X = blobs()[0]
both_settings = pytest.mark.parametrize("novelty", [False, True])


def detector(*arguments, **options):
    return GMMOutlierDetector(*arguments, **{"random_state": 0} | options)


def noise(n, d, seed=0):
    return np.random.default_rng(seed).normal(size=(n, d))


def rate(model, rows):
    return (model.predict(rows) < 0).mean()


@pytest.mark.filterwarnings("ignore:Too few rows")
@both_settings
@pytest.mark.parametrize(("n", "most"), [(60, 0.03), (200, 0.018)])
def test_the_share_holds_on_new_rows(n, most, novelty):
    models = (detector(novelty=novelty).fit(noise(n, 10, seed)) for seed in range(1, 5))
    assert 0.002 < np.mean([rate(model, noise(5000, 10)) for model in models]) < most


@both_settings
def test_the_share_holds_on_thousands_of_rows(novelty):
    assert (
        0.005 < rate(detector(novelty=novelty).fit(noise(5000, 10, 1)), noise(20_000, 10)) < 0.015
    )


def test_the_share_holds_with_holes_and_weights():
    model, rates = detector(contamination=0.05, novelty=True, missing="marginalize"), []
    for seed in range(4):
        rows, rng = noise(5400, 10, seed), np.random.default_rng(1)
        rows[rng.random(rows.shape) < 0.1] = np.nan
        model.fit(rows[:400], sample_weight=rng.integers(1, 4, 400))
        rates.append(rate(model, rows[400:]))
    assert 0.025 < np.mean(rates) < 0.075


@both_settings
@pytest.mark.parametrize(
    "weigh",
    [
        lambda rng: np.full(400, 5.0),
        lambda rng: np.full(400, 1 / 400),
        lambda rng: rng.integers(1, 100, 400),
        lambda rng: 500 * rng.lognormal(size=400),
    ],
)
def test_the_share_holds_with_any_weights(weigh, novelty):
    model, rates = detector(contamination=0.05, novelty=novelty), []
    for rng in map(np.random.default_rng, range(3)):
        rows = rng.normal(size=(2400, 8))
        rates.append(rate(model.fit(rows[:400], sample_weight=weigh(rng)), rows[400:]))
    assert 0.025 < np.mean(rates) < 0.08


@both_settings
def test_a_weight_is_a_repeat_and_a_uniform_one_changes_nothing(novelty):
    rows, counts = noise(300, 4, 3), np.random.default_rng(4).integers(1, 4, 300)
    model, new = detector(novelty=novelty), noise(50, 4, 5)
    repeated = model.fit(rows.repeat(counts, axis=0)).decision_function(new)
    for factor in 1, 40:
        model.fit(rows, sample_weight=factor * counts)
        assert_allclose(model.decision_function(new), repeated, atol=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_the_share_holds_in_every_fit_beside_a_small_cluster(seed):
    """Whether such a cluster is marked down varies between fits, and must not move the cut."""
    rng = np.random.default_rng(seed)
    centres = rng.choice([0, 7, 19], (12_000, 1), p=[0.5, 0.33, 0.17])
    rows = rng.normal(centres, size=(12_000, 1 + seed % 2))
    assert 0.035 < rate(detector(contamination=0.05).fit(rows[:2000]), rows[2000:]) < 0.07


@pytest.mark.filterwarnings("ignore:.*share one score")
@pytest.mark.parametrize("n_columns", [2, 8])
def test_a_new_combination_of_frequent_levels_is_novel(n_columns):
    """The few distinct rows stand for thousands of observations."""
    levels = np.random.default_rng(0).integers(6, size=3000)
    table = pd.DataFrame({f"c{i}": pd.Categorical((levels + i) % 6) for i in range(n_columns)})
    model = detector(novelty=True).fit(table)
    assert rate(model, table) == 0
    assert rate(model, table.assign(c0=table.c1)) == 1


def test_a_far_row_that_recurs_leaves_the_cut_where_it_is():
    rows = noise(5000, 4, 2)
    rows[::5] = 30
    model = detector(contamination=0.05, novelty=True).fit(rows[:1000])
    assert 0.03 < rate(model, rows[1000:]) < 0.07


def test_the_cut_does_not_depend_on_the_order_of_rows():
    rows = noise(200, 10)
    assert_allclose(detector().fit(rows).offset_, detector().fit(chunked(rows[::-1], 70)).offset_)


@pytest.mark.parametrize(("n", "d", "far"), [(100, 30, 1), (200, 10, 2), (500, 20, 5)])
def test_gross_outliers_among_few_rows_are_flagged(n, d, far):
    rows = noise(n, d)
    rows[:far] += 6 * np.sign(noise(far, d, seed=1))
    assert (detector().fit_predict(rows)[:far] < 0).all()


@both_settings
def test_many_rows_get_the_exact_quantile_in_three_scans(novelty):
    rows = noise(150_000, 3)
    model = detector(contamination=0.002, novelty=novelty).fit(chunked(rows, 40_000))
    assert ((model.predict(rows) < 0).sum(), model.n_passes_) == (300, 3)


def test_a_given_mixture_is_exact_on_few_rows():
    assert (detector(2, contamination=0.05).fit_predict(noise(200, 10)) < 0).sum() == 10


@pytest.mark.parametrize("n_components", [None, 1])
@pytest.mark.parametrize(("n", "share", "needed"), [(3, 0.01, 99), (181, 0.005, 199)])
def test_too_few_rows_for_the_share(n, share, needed, n_components):
    with pytest.warns(UserWarning, match=f"takes {needed} rows, and X has {n}"):
        detector(n_components, contamination=share).fit(noise(n, 1))


def test_what_recurs_in_normal_rows_is_normal():
    past, routine = noise(6030, 6), 9 + 0.3 * noise(500, 6, seed=1)
    past[:3000, 0] += 8
    past[:30] = 9 + 0.3 * noise(30, 6, seed=2)
    assert rate(detector().fit(past), routine) > 0.9
    model = detector(novelty=True).fit(past)
    assert rate(model, routine) < 0.15
    assert rate(model, -routine) == 1
    assert not np.concatenate(model.light_).any()


@pytest.mark.filterwarnings("ignore:In the fitted mixture")
def test_a_given_mixture_keeps_every_component_for_novelties():
    rows = noise(2000, 3)
    rows[:3] += 100
    sizes = [detector(2, novelty=novelty).fit(rows).gmm_.n_components for novelty in (False, True)]
    assert sizes == [1, 2]


@both_settings
def test_a_new_row_that_is_off_where_no_row_varied(novelty):
    rows = noise(3200, 3)
    rows = np.c_[rows, rows.sum(axis=1), np.eye(4)[np.arange(3200) % 4], np.zeros(3200)]
    with pytest.warns(UserWarning, match="is constant"):
        model = detector(novelty=novelty).fit(rows[:1200])
    total, level, constant = (rows[1200:].copy() for _ in range(3))
    total[:, 3] += 0.1
    level[:, 4:8] = 0
    constant[:, 8] = 0.1
    assert rate(model, rows[1200:]) < 0.025
    assert [rate(model, new) for new in (total, level, constant)] == [1, 1, 1]


@both_settings
def test_the_model_keeps_no_row(novelty):
    rows = np.random.default_rng(0).standard_t(2, size=(1500, 3))
    means = np.concatenate([gmm.means_ for gmm in detector(novelty=novelty).fit(rows).gmms_])
    assert abs(means[:, None] - rows).max(axis=2).min() > 1e-6


@pytest.mark.filterwarnings("ignore:.*is constant")
@pytest.mark.parametrize("load", [load_breast_cancer, load_digits])
def test_ranks_are_level_with_the_alternatives(load):
    rows, labels = load(return_X_y=True)
    odd = labels == labels[18]
    normal, anomalies = rows[~odd][:700], rows[odd][:15]
    mixed = np.r_[anomalies, normal]
    ours, forest = (
        roc_auc_score(np.arange(len(mixed)) < 15, -model.fit(mixed).score_samples(mixed))
        for model in (detector(), IsolationForest(random_state=0))
    )
    assert ours > forest - 0.03

    past, now = normal[::2], np.r_[anomalies, normal[1::2]]
    sds, truth = np.where(past.std(axis=0), past.std(axis=0), 1), np.arange(len(now)) < 15
    distances = NearestNeighbors().fit(past / sds).kneighbors(now / sds)[0][:, -1]
    scores = detector(novelty=True).fit(past).score_samples(now)
    assert roc_auc_score(truth, -scores) > roc_auc_score(truth, distances) - 0.02


@both_settings
@pytest.mark.parametrize("covariance_type", ["tied", "spherical", "VEV", "factor"])
def test_other_covariance_types(covariance_type, novelty):
    rows = noise(10_000, 2)
    model = detector(covariance_type=covariance_type, novelty=novelty).fit(rows)
    assert model.gmm_.covariance_type == covariance_type
    assert rate(model, rows) == 0.01
    assert rate(model, rows + 8) == 1


@both_settings
def test_saving(novelty, tmp_path):
    model = detector(contamination=0.02, novelty=novelty).fit(X)
    model.save(tmp_path / "model")
    opened = daskgmm.load(tmp_path / "model")
    assert opened.get_params() == model.get_params()
    assert_array_equal(opened.decision_function(X), model.decision_function(X))


def test_contamination_is_the_complement_of_threshold():
    model = detector(3, contamination=0.05).fit(X)
    assert model.offset_ == detector(3, threshold=0.95).fit(X).offset_
    assert rate(model.set_threshold(0.9, X), X) == 0.1
    assert model.contamination is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contamination": 0.01, "threshold": 0.99}, "not both"),
        ({"contamination": 0.99}, "contamination"),
        ({"contamination": 0.1, "method": "stddev"}, "no fixed share"),
        ({"novelty": True, "method": "component"}, "all normal"),
        ({"novelty": True, "max_group_weight": 0.1}, "all normal"),
    ],
)
def test_parameters_that_contradict_each_other(options, message):
    with pytest.raises(ValueError, match=message):
        detector(**options).fit(X)


def test_a_threshold_that_was_meant_as_contamination():
    with pytest.warns(UserWarning, match="flags 95% .* contamination=0.05"):
        assert rate(detector(3, threshold=0.05).fit(X), X) == 0.95


@pytest.mark.parametrize(
    ("sizes", "angles"),
    [((1000, 1000), 2), ((1500, 900, 300), 3), ((500,) * 6, 6)],
)
def test_a_group_between_normal_clusters(sizes, angles):
    turns = 2 * np.pi * np.arange(angles) / angles
    centres = np.r_[[[0, 0]], 14 * np.c_[np.cos(turns), np.sin(turns)]]
    rows, labels = blobs(0, (40, *sizes), centres)
    assert_array_equal(detector(method="component").fit_predict(rows) < 0, labels == 0)


@given(st.lists(st.floats(0.001, 1), min_size=1, max_size=12), st.floats(0, 0.99))
def test_a_group_is_clearly_lighter_than_every_cluster(sizes, most):
    weights = np.array(sizes) / sum(sizes)
    light = lighter_than_the_rest(weights, most)
    assert weights[light].sum() <= most + 1e-9
    assert weights[light].max(initial=0) <= 0.7501 * weights[~light].min()


@pytest.mark.parametrize("options", [{}, {"max_group_weight": 0.2}, {"method": "component"}])
@pytest.mark.parametrize(
    "template", [{"noise": True}, {"covariance_type": "VEI"}, {"covariance_type": "factor"}]
)
def test_templates_of_other_families(template, options):
    rows = noise(1000, 4)
    rows[:60] += 9
    rows[-5:] = np.random.default_rng(1).uniform(-12, -6, (5, 4))
    model = detector(mixture=daskgmm.GaussianMixture(2, **template), **options).fit(rows)
    scores = model.score_samples(rows)
    assert len(np.unique(scores)) == len(rows)
    if options:
        assert np.median(scores[:60]) < scores[60:-5].min()
    else:
        assert (model.predict(rows)[-5:] < 0).all()
