"""The search, variational Bayes and online updates."""

import pickle

import numpy as np
import pytest
import sklearn.mixture
from numpy.testing import assert_allclose

from benchmarks.data import HARD_CASES, benchmark_data, blobs
from daskgmm import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch, GMMClassifier
from daskgmm._em import fit as fitting
from tests.helpers import TYPES, assert_same_fit, chunked

X, LABELS = blobs()
WEIGHT_PRIORS = ("dirichlet_process", "dirichlet_distribution")


@pytest.mark.parametrize("criterion", ["bic", "aic", "icl"])
def test_search_results(criterion):
    rows = blobs(sizes=(200, 200, 200), sds=[[1, 3], [3, 1], [1, 1]])[0]
    search = GaussianMixtureSearch([1, 3, 2, 601], criterion=criterion, random_state=0).fit(rows)
    results = search.results_
    best = results.loc[results[criterion].idxmin()]
    assert search.best_params_ == dict(best[["n_components", "covariance_type"]])
    assert best.n_components == 3
    twin = search.best_estimator_.to_sklearn()
    expected = 600 * twin.score(rows), twin.bic(rows), twin.aic(rows), search.icl(rows)
    assert_allclose(best[["log_likelihood", "bic", "aic", "icl"]].astype(float), expected)
    assert (search.predict(rows) == twin.predict(rows)).all()
    assert (results.note.str.startswith("failed") == (results.n_components == 601)).all()
    assert (results.converged == (results.note == "")).all()


def test_search_shares_scans_and_stops_the_hopeless():
    search = GaussianMixtureSearch(random_state=0)
    search.fit(chunked(benchmark_data(300_000, 8, 5, 4)[0], 50_000))
    assert search.best_params_ == {"n_components": 5, "covariance_type": "full"}
    assert search.n_passes_ <= 15
    assert search.results_.note.str.contains("stopped early").any()


def test_search_is_not_fooled_by_integers():
    search = GaussianMixtureSearch(range(1, 11), covariance_type="full", random_state=0)
    assert search.fit(HARD_CASES["integers"](0).X).best_params_["n_components"] == 2


def test_search_in_batches(monkeypatch):
    def fit():
        return GaussianMixtureSearch((2, 3, 4), covariance_type="full", random_state=0).fit(
            chunked(X, 1000)
        )

    together = fit()
    monkeypatch.setattr(fitting, "SAMPLE_VALUES", 30)
    batched = fit()
    assert_same_fit(batched.best_estimator_, together.best_estimator_, 0)
    assert_allclose(batched.results_.bic, together.results_.bic, rtol=1e-3)
    assert batched.n_passes_ > together.n_passes_


def test_search_warns_at_the_top_of_its_range():
    with pytest.warns(UserWarning, match="largest that was tried"):
        GaussianMixtureSearch((1, 2)).fit(X)


@pytest.mark.parametrize("kind", [GaussianMixtureSearch, BayesianGaussianMixture])
def test_weights_must_count_as_rows(kind):
    for model in kind(), GMMClassifier(mixture=kind()):
        with pytest.raises(ValueError, match="Rescale"):
            model.fit(X, LABELS, sample_weight=np.full(len(X), 0.5))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("weight_prior", WEIGHT_PRIORS)
@pytest.mark.parametrize("covariance_type", TYPES)
def test_variational_steps_equal_scikit_learns(covariance_type, weight_prior):
    rows = benchmark_data(900, 3, 3)[0]
    options = {"covariance_type": covariance_type, "weight_concentration_prior_type": weight_prior}
    theirs = sklearn.mixture.BayesianGaussianMixture(
        n_components=4, max_iter=3, tol=0, warm_start=True, random_state=0, **options
    ).fit(rows)
    ours = BayesianGaussianMixture.from_sklearn(theirs).set_params(accelerate=False)
    ours.fit(chunked(rows, 200)), theirs.fit(rows)
    for name in (name for name in vars(theirs) if name.endswith("_")):
        mine, other = getattr(ours, name), getattr(theirs, name)
        other = np.squeeze(other) if "bound" in name else other  # a tied bound has shape (1,)
        assert np.shape(mine) == np.shape(other), name
        assert_allclose(mine, other, rtol=1e-8, err_msg=name)
    assert_allclose(ours.score_samples(rows), theirs.score_samples(rows), rtol=1e-9)


@pytest.mark.parametrize("weight_prior", WEIGHT_PRIORS)
@pytest.mark.parametrize("covariance_type", TYPES)
def test_the_variational_bound_is_that_of_the_returned_model(covariance_type, weight_prior):
    """The heaviest cluster has the highest mean, so sorting by mean would lower the bound."""
    rows = blobs(sizes=(40, 100, 260), centres=[[0, 0], [6, 9], [13, 2]])[0]
    options = {"covariance_type": covariance_type, "weight_concentration_prior_type": weight_prior}
    model = BayesianGaussianMixture(6, random_state=0, **options).fit(rows)
    # scikit-learn's formula holds after an M-step, which at convergence leaves the model as it is.
    twin = model.to_sklearn().set_params(reg_covar=0, warm_start=True, max_iter=1, tol=1e9)
    priors = "mean_precision_prior", "mean_prior", "covariance_prior"  # its defaults are others
    twin.set_params(**{name: getattr(model, f"{name}_") for name in priors}).fit(rows)
    assert_allclose(twin.weights_, model.weights_, atol=1e-4)
    assert_allclose(model.lower_bound_, np.squeeze(twin.lower_bound_), rtol=0, atol=1e-3)


@pytest.mark.parametrize("covariance_type", TYPES)
def test_the_variational_bound_never_falls(covariance_type):
    options = {"init_params": "kmeans", "accelerate": False, "tol": 1e-5, "random_state": 0}
    model = BayesianGaussianMixture(5, covariance_type=covariance_type, **options).fit(X)
    assert model.n_iter_ > 10
    assert (np.diff(model.lower_bounds_) > 0).all()


@pytest.mark.parametrize("weight_prior", WEIGHT_PRIORS)
@pytest.mark.parametrize("size", [1000, 100_000])
def test_surplus_components_are_emptied(size, weight_prior):
    model = BayesianGaussianMixture(
        10, weight_concentration_prior_type=weight_prior, random_state=0
    )
    model.fit(blobs(sizes=(size,) * 3)[0])
    assert (model.weights_ > 0.01).sum() == 3
    assert model.n_passes_ <= 15


@pytest.mark.parametrize("name", ["small units", "mixed scales", "a far cluster", "integers"])
def test_default_priors_follow_the_data(name):
    case = HARD_CASES[name](0)
    assert case.solved_by(BayesianGaussianMixture(6, random_state=0).fit(case.X))


def test_no_variational_component_collapses():
    rows = np.r_[X, np.full((200, 2), 30.0)]
    model = BayesianGaussianMixture(5, random_state=0).fit(rows)
    assert np.linalg.eigvalsh(model.covariances_).min() > 0.01


@pytest.mark.parametrize("covariance_type", TYPES)
def test_one_sweep_is_as_good_as_a_fit(covariance_type):
    rows = benchmark_data(60_000, 4, 4, 4)[0]
    model = GaussianMixture(4, covariance_type=covariance_type, random_state=0)
    for batch in np.split(rows, [2000, 2001, 2001, *range(3000, 60_000, 3000)]):
        model = pickle.loads(pickle.dumps(model.partial_fit(batch)))
    whole = GaussianMixture(4, covariance_type=covariance_type, random_state=0).fit(rows)
    assert model.score(rows) > whole.score(rows) - 0.01
    assert_allclose(model.weight_seen_, len(rows))


def test_one_online_component_is_exact():
    model = GaussianMixture().fit(X[:50]).partial_fit(chunked(X[50:-1])).partial_fit(X[-1:])
    assert_same_fit(model, GaussianMixture().fit(X))


def test_forgetting_follows_drift_and_keeps_numbers():
    model = GaussianMixture(3, forgetting=0.7, random_state=0)
    centres = np.array([[0.0, 0], [3, 15], [6, 30]])
    for step in range(30):
        centres[0, 0] += 0.4
        model.partial_fit(blobs(step, centres=centres)[0])
    assert_allclose(model.means_, centres, atol=0.3)


def test_a_column_that_starts_constant_gets_its_own_unit():
    with pytest.warns(UserWarning, match="constant"):
        model = GaussianMixture().partial_fit(X * [1, 0])
    expected = np.r_[0 * X, X][:, 1].var() * 1e-14
    assert_allclose(model.partial_fit(X * [1, 1e-7]).covariances_[0, 1, 1], expected, rtol=1e-6)


def test_a_rejected_batch_changes_nothing():
    model = GaussianMixture(3, random_state=0).partial_fit(X)
    before = pickle.dumps(model)
    for bad in X * np.nan, X[:, :1]:
        with pytest.raises(ValueError, match=r"missing values|expecting 2 features"):
            model.partial_fit(bad)
    assert pickle.dumps(model) == before
