"""The default classifier, against known probabilities and scikit-learn's classifiers."""

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax
from sklearn.datasets import load_breast_cancer, load_iris, load_wine, make_classification
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss

import daskgmm
from benchmarks.data import blobs
from daskgmm import GaussianMixture, GMMClassifier
from daskgmm._classification.relevance import relevant_coordinates
from tests.helpers import chunked, with_holes, write_parts


def customers(seed, n):
    """Related categories, skewed and missing numbers, and each row's true chance of leaving."""
    rng = np.random.default_rng(seed)
    plan = rng.choice(3, n, p=[0.5, 0.3, 0.2])
    spend = rng.lognormal(plan, 1) * (rng.random(n) > 0.2)
    age, has_age = rng.uniform(18, 80, n), rng.random(n) > 0.15
    risk = np.where(has_age, abs(age - 50) / 8, 3.5) + (plan == 1) - np.log1p(spend) - 1
    copies = {
        f"offer{i}": pd.Categorical(np.where(rng.random(n) < 0.9, plan, rng.integers(3, size=n)))
        for i in range(4)
    }
    table = pd.DataFrame({"plan": np.array(["a", "b", "c"])[plan], "spend": spend, **copies})
    return (
        table.assign(age=np.where(has_age, age, np.nan)),
        rng.random(n) < expit(risk),
        expit(risk),
    )


def classifier(*arguments, **options):
    return GMMClassifier(*arguments, missing="marginalize", **options)


(TABLE, LEFT, _), (NEW, NEW_LEFT, CHANCES) = customers(1, 1500), customers(2, 4000)


@pytest.fixture(scope="module")
def fitted():
    return classifier().fit(TABLE, LEFT)


def test_a_raw_table_gets_nearly_its_true_probabilities(fitted):
    assert abs(fitted.predict_proba(NEW)[:, 1] - CHANCES).mean() < 0.06
    forest = RandomForestClassifier(40, random_state=3).fit(pd.get_dummies(TABLE), LEFT)
    assert fitted.score(NEW, NEW_LEFT) > forest.score(pd.get_dummies(NEW), NEW_LEFT)


def test_log_scaled_columns():
    model = classifier(log_features=["spend"]).fit(TABLE, LEFT)
    assert abs(model.predict_proba(NEW)[:, 1] - CHANCES).mean() < 0.06


@pytest.mark.filterwarnings("ignore:Class")  # a component may hold the rows that spend nothing
@pytest.mark.parametrize("options", [{"n_components": 1}, {"mixture": GaussianMixture(3)}])
def test_a_fixed_model_is_calibrated_unless_that_is_turned_off(options):
    def overconfidence(model):
        proba = model.fit(TABLE, LEFT).predict_proba(NEW)
        truth = np.where(proba[:, 1] > 0.5, CHANCES, 1 - CHANCES)
        return (proba.max(axis=1) - truth).mean()

    models = [classifier(calibrate=c, random_state=5, **options) for c in (True, False)]
    assert abs(overconfidence(models[0])) < 0.03 < overconfidence(models[1])
    assert_array_equal(models[0].gmms_[True].means_, models[1].gmms_[True].means_)


def test_it_is_saved_and_stays_lazy(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    lazy = daskgmm.load(tmp_path / "model").predict_proba(write_parts(NEW, tmp_path / "rows"))
    assert dask.is_dask_collection(lazy)
    assert_allclose(lazy.compute(), fitted.predict_proba(NEW), atol=1e-12)
    assert_array_equal(daskgmm.load(tmp_path / "model").predict(NEW), fitted.predict(NEW))


def test_a_new_level_says_nothing(fitted):
    assert abs(fitted.predict_proba(NEW.assign(offer0=7))[:, 1] - CHANCES).mean() < 0.07


def test_a_weight_of_two_is_the_row_twice():
    weights = np.random.default_rng(6).integers(1, 4, 400)
    rows = np.random.default_rng(7).permutation(np.repeat(np.arange(400), weights))
    weighted = classifier().fit(TABLE[:400], LEFT[:400], sample_weight=weights)
    repeated = classifier().fit(TABLE.iloc[rows], LEFT[rows])
    assert_allclose(weighted.predict_proba(NEW), repeated.predict_proba(NEW), atol=1e-4)


@pytest.mark.parametrize("spread", [0, 1])
def test_large_weights_make_it_no_surer(spread):
    X, y = load_breast_cancer(return_X_y=True)
    weights = 500 * np.random.default_rng(8).lognormal(0, spread, len(y[::4]))
    plain, heavy = (
        GMMClassifier().fit(X[::4], y[::4], w).predict_proba(X) for w in (None, weights)
    )
    assert log_loss(y, heavy) < log_loss(y, plain) + 0.02 + 0.05 * spread


def test_patterns_with_counts_are_many_rows():
    patterns = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    chances, counts = np.array([0.05, 0.8, 0.7, 0.3]), np.array([4000, 3000, 2000, 1000])
    weights = np.append(counts * (1 - chances), counts * chances)
    model = GMMClassifier().fit(np.tile(patterns, (2, 1)), np.arange(8) // 4, weights)
    assert_allclose(model.predict_proba(patterns)[:, 1], chances, atol=0.03)


def test_units_change_no_probability(fitted):
    def rescaled(table):
        return table.assign(spend=table.spend * 1e6, age=table.age / 1e3 - 7)

    found = classifier().fit(rescaled(TABLE), LEFT).predict_proba(rescaled(NEW))
    assert_allclose(found, fitted.predict_proba(NEW), atol=1e-4)


def test_priors_shift_the_odds(fitted):
    found = classifier(priors=[0.9, 0.1]).fit(TABLE, LEFT).predict_log_proba(NEW)
    shift = np.diff(found) - np.diff(fitted.predict_log_proba(NEW))
    assert_allclose(shift, np.log(0.1 / 0.9) - np.log(LEFT.mean() / (1 - LEFT.mean())))


@pytest.mark.parametrize(("share", "unknown"), [(0.1, 0), (0.01, 0), (0.1, 0.3), (0.5, 0.02)])
def test_a_flag_that_names_the_class_decides(share, unknown):
    rng = np.random.default_rng(9)
    y, known = rng.random(2000) < share, rng.random(2000) >= unknown
    X = np.c_[rng.normal(size=2000), np.where(known, y, -999)]
    assert_array_equal(GMMClassifier().fit(X, y).predict(X)[known], y[known])


@pytest.mark.parametrize("counts", [(1, 0), (0, 3), (4, 3)])
def test_a_rare_unrelated_flag_decides_nothing(counts):
    X, y = blobs(10, (1500, 1500), [[0, 0], [3, 0]])
    X, flag = np.exp(X / 2), np.zeros(len(y))
    for label, count in enumerate(counts):
        flag[np.flatnonzero(y == label)[:count]] = 1
    model = GMMClassifier().fit(np.c_[X, flag], y)
    assert model.score(np.c_[X, np.ones(len(y))], y) > model.score(np.c_[X, flag], y) - 0.02


def test_a_column_that_only_new_rows_lack_is_integrated_out():
    X, y = blobs(11, (1000, 1000), [[0, 0], [2, 2]])
    X[:, 1] = np.exp(X[:, 1] / 4)
    proba = classifier().fit(X, y).predict_proba(X * [1, np.nan])[:, 1]
    assert abs(proba - expit(2 * X[:, 0] - 2)).mean() < 0.07


def test_the_clusters_of_each_class_are_found_in_few_passes():
    X, y = make_classification(40_000, 6, n_informative=4, n_clusters_per_class=3, random_state=12)
    model = GMMClassifier(random_state=1).fit(chunked(X, 10_000), chunked(y, 10_000))
    told = GMMClassifier(3, calibrate=False, random_state=1).fit(X[:5000], y[:5000])
    assert model.score(X, y) > told.score(X, y) - 0.003
    assert min(gmm.n_components for gmm in model.gmms_.values()) >= 3
    assert model.n_passes_ <= 5


def test_more_rows_than_the_sample_give_the_same_bits_on_every_scheduler():
    rng = np.random.default_rng(13)
    X = rng.uniform(-3, 3, (280_000, 2))
    chances = expit(3 * np.sign(X[:, 0] - 1) + X[:, 1])
    y, X = rng.random(len(X)) < chances, with_holes(X, 0.001, seed=14)
    found, blocks = [], (100_000, 0, 180_000)
    for scheduler in "sync", "threads":
        with dask.config.set(scheduler=scheduler):
            model = classifier(random_state=2).fit(chunked(X, blocks), chunked(y, blocks))
        found.append(model.predict_proba(X[:5000])[:, 1])
    assert_array_equal(*found)
    assert abs(found[0] - chances[:5000]).mean() < 0.04
    assert model.n_passes_ <= 5


@pytest.mark.filterwarnings("ignore:Class")
def test_too_few_rows_to_hold_out_get_bayes_rule():
    X, y = load_iris(return_X_y=True)
    models = GMMClassifier(), GMMClassifier(1, calibrate=False)
    assert_array_equal(*(model.fit(X[::17], y[::17]).predict_proba(X) for model in models))


def test_a_class_of_one_row_is_named_and_predicted():
    X, y = blobs(15, (300, 300, 1), [[0, 0], [2, 0], [30, 30]])
    with pytest.warns(UserWarning, match="Class 2"):
        assert GMMClassifier().fit(X, y).predict(X[y == 2] + 0.2) == 2


def test_one_tied_component_is_linear_discriminant_analysis():
    X, y = load_wine(return_X_y=True)
    model = GMMClassifier(1, covariance_type="tied", calibrate=False).fit(X[:, :6], y)
    theirs = LinearDiscriminantAnalysis(solver="lsqr").fit(X[:, :6], y)
    for gmm in model.gmms_.values():
        assert_allclose(gmm.covariances_, theirs.covariance_, rtol=1e-6)
    assert_allclose(model.predict_proba(X[:, :6]), theirs.predict_proba(X[:, :6]), atol=1e-6)


@pytest.mark.parametrize("n_components", [2, "auto"])
def test_all_tied_components_share_one_covariance(n_components):
    X, cluster = blobs(16, (300,) * 4, [[0, 0], [9, 0], [9, 9], [0, 9]], sds=[1, 2])
    model = GMMClassifier(n_components, covariance_type="tied", random_state=3).fit(X, cluster % 2)
    assert_array_equal(model.gmms_[0].covariances_, model.gmms_[1].covariances_)
    assert_allclose(model.gmms_[0].covariances_, np.diag([1, 4]), atol=0.4)


@pytest.mark.filterwarnings("ignore:Class")
@pytest.mark.parametrize("n_components", [1, "auto"])
def test_more_columns_than_rows_of_pure_noise_give_no_confidence(n_components):
    X, y = np.random.default_rng(17).normal(size=(540, 100)), np.arange(540) % 2
    proba = GMMClassifier(n_components).fit(X[:40], y[:40]).predict_proba(X[40:])
    assert log_loss(y[40:], proba) < 0.85


def test_a_row_without_values_gets_the_priors(fitted):
    assert_allclose(fitted.predict_proba(NEW[:3].map(lambda _: np.nan)), [fitted.priors_] * 3)


@pytest.mark.filterwarnings("ignore:Class")
def test_a_class_that_always_lacks_a_column_is_known_by_that():
    X, y = blobs(18, (200, 200), [[0, 0], [1, 0]])
    X[y == 0, 1] = np.nan
    assert classifier().fit(X, y).score(X, y) == 1


@pytest.mark.parametrize("covariance_type", ["full", "spherical", "factor", "tied"])
def test_plain_bayes_rule_follows_the_attributes_of_each_class(covariance_type):
    table = TABLE.dropna().assign(left=LEFT[TABLE["age"].notna()])
    options = {"covariance_type": covariance_type, "calibrate": False, "random_state": 6}
    model = GMMClassifier({False: 1, True: 2}, **options).fit(table, "left")
    for rows in table[:40], table.sample(20_000, replace=True, random_state=6):
        model.gmms_[True].means_[0] += 1
        joint = np.log(model.priors_) + np.transpose(
            [gmm.score_samples(rows) for gmm in model.gmms_.values()]
        )
        assert_allclose(model.predict_log_proba(rows), log_softmax(joint, axis=1), atol=1e-9)
    model.gmms_[False].means_ = np.zeros((2, 2))
    with pytest.raises(ValueError, match=r"means_ should have the shape \(1, 2\)"):
        model.predict(table)


@pytest.mark.parametrize("seed", [11, 12])
def test_a_rule_on_two_columns_is_found_among_noise(seed, tmp_path):
    X = np.random.default_rng(seed).lognormal(size=(2000, 30))
    y = (X[:, seed] > 1) ^ (X[:, 20] > 1.2)
    GMMClassifier(random_state=seed).fit(X[:800], y[:800]).save(tmp_path / "model")
    model = daskgmm.load(tmp_path / "model")
    assert model._ensemble.coordinates.relevant.tolist() == [seed, 20]
    assert model.score(X[800:], y[800:]) > 0.94


@pytest.mark.parametrize("n_classes", [2, 5])
def test_noise_and_effects_that_add_up_single_out_no_columns(n_classes):
    rng, classes = np.random.default_rng(n_classes), np.arange(n_classes).repeat(300)
    for shift in 0, 0.3:
        ranks = rng.normal(size=(25, len(classes))) + shift * np.outer(np.arange(25) < 3, classes)
        assert not len(relevant_coordinates(ranks, classes, np.ones(len(classes))))
