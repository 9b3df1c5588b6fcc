"""A covariance type is one class, and so is a kind of component."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp, softmax
from sklearn.metrics import adjusted_rand_score

import daskgmm
from daskgmm._components.component import Component
from daskgmm._components.gaussian.covariance import COVARIANCE_STRUCTURES, Diagonal, register
from daskgmm._em.fit import fit_many
from daskgmm._em.m_step import MStep
from daskgmm._em.online import Stream
from daskgmm._model import codec
from daskgmm._model.mixture import Mixture
from daskgmm._model.model import Model
from daskgmm._model.registry import ModelType
from daskgmm._model.values import ModelParameters
from daskgmm._starts.classic import Given
from daskgmm._types import Rows
from tests.components.poisson import Poisson
from tests.fitting import spec_of, surveyed
from tests.helpers import chunked, frame, with_holes

TABLE, LABELS = frame(centres=[[0, 0], [20, 5], [40, 60]], sds=[[1, 3]] * 3)
ROWS = TABLE.to_numpy()


@pytest.fixture
def equal_variances():
    @register
    class EqualDiagonal(Diagonal):
        name = "equal"

        def n_parameters(self, k, d):
            return d

        def estimate(self, scatter, weight):
            return np.tile(scatter.sum(axis=0) / weight.sum(), (len(weight), 1))

    yield
    COVARIANCE_STRUCTURES.pop("equal", None)


def test_it_fits_the_pooled_variance(equal_variances):
    model = daskgmm.GaussianMixture(3, covariance_type="equal", random_state=0).fit(chunked(ROWS))
    pooled = ((TABLE - TABLE.groupby(LABELS).transform("mean")) ** 2).mean()
    assert_allclose(model.covariances_, [pooled] * 3, rtol=1e-6)


def test_a_search_counts_its_parameters(equal_variances):
    types = "full", "diag", "equal"
    search = daskgmm.GaussianMixtureSearch(range(1, 5), covariance_type=types, random_state=0)
    assert search.fit(ROWS).best_params_ == {"n_components": 3, "covariance_type": "equal"}


def test_a_transform_takes_it_with_holes_and_saves_it(equal_variances, tmp_path):
    X = with_holes(ROWS, 0.05)
    model = daskgmm.GMMClassifier(covariance_type="equal", missing="marginalize").fit(X, LABELS)
    model.save(tmp_path / "model")
    assert daskgmm.load(tmp_path / "model").score(ROWS, LABELS) == 1


def test_a_stream_and_a_loaded_model_keep_its_constraint(equal_variances, tmp_path):
    model = daskgmm.GaussianMixture(3, covariance_type="equal", random_state=0).fit(ROWS[:800])
    model.partial_fit(ROWS[800:1600]).save(tmp_path / "model")
    model = daskgmm.load(tmp_path / "model").partial_fit(ROWS[1600:])
    pooled = ((TABLE - TABLE.groupby(LABELS).transform("mean")) ** 2).mean()
    assert_allclose(model.covariances_, [pooled] * 3, rtol=1e-6)


def test_the_bayesian_model_has_no_prior_for_it(equal_variances):
    with pytest.raises(ValueError, match=r"covariance_type.*'equal'"):
        daskgmm.BayesianGaussianMixture(3, covariance_type="equal").fit(ROWS)


def test_its_file_is_refused_where_it_is_not_registered(equal_variances, tmp_path):
    daskgmm.GaussianMixture(covariance_type="equal").fit(ROWS).save(tmp_path / "model")
    del COVARIANCE_STRUCTURES["equal"]
    with pytest.raises(ValueError, match=r"covariance_type.*'equal'"):
        daskgmm.load(tmp_path / "model")


def test_scikit_learn_gets_the_same_model(equal_variances):
    model = daskgmm.GaussianMixture(3, covariance_type="equal", random_state=0).fit(ROWS)
    assert_allclose(model.to_sklearn().score_samples(ROWS), model.score_samples(ROWS))


POISSON = Model((Poisson(3),))
SHARES = np.array([0.5, 0.3, 0.2])
OVERLAPPING = np.array([[3.0, 6, 2], [5, 4, 3], [7, 8, 2]])
APART = np.array([[1.0, 20, 4], [12, 3, 4], [30, 25, 9]])


def counts(rates, n):
    rng = np.random.default_rng(0)
    return rng.poisson(rates[rng.choice(len(rates), n, p=SHARES)])


def given(rates):
    return Given(Mixture(POISSON, np.ones(len(rates)), ModelParameters((np.array(rates, float),))))


def plain_em(X, rates, n_steps):
    """From equal weights: the weights, the rates, and the log-likelihood a row before each step."""
    X, repeats = np.unique(X, axis=0, return_counts=True)
    weights, scores = np.full(len(rates), 1 / len(rates)), []
    for _ in range(n_steps):
        joint = np.log(weights) + stats.poisson.logpmf(X[:, None], rates).sum(axis=2)
        scores.append(np.average(logsumexp(joint, axis=1), weights=repeats))
        resp = softmax(joint, axis=1) * repeats[:, None]
        weights, rates = resp.sum(axis=0) / resp.sum(), resp.T @ X / resp.sum(axis=0)[:, None]
    return weights, rates, scores


def test_the_poisson_component_has_only_the_abstract_methods():
    own = {name for name in vars(Poisson) if not name.startswith("_")}
    assert own == Component.__abstractmethods__ | {"name"}


def test_a_component_gets_the_scan():
    X = counts(OVERLAPPING, 3000)
    with surveyed(chunked(X, 700)) as (table, summary):
        spec = spec_of(summary, POISSON, [given(APART)], accelerate=False, tol=0, max_iter=5)
        (result,) = fit_many(table, [spec])
    weights, rates, scores = plain_em(X, APART, 5)
    assert_allclose(result.weights, weights, rtol=1e-10)
    assert_allclose(result.mixture.means, rates, rtol=1e-10)
    assert_allclose(result.lower_bounds, scores, rtol=1e-12)
    assert result.n_passes == 1 + 5


def test_a_component_gets_restarts():
    X = counts(APART, 3000)
    poor, good = APART[[0, 0, 2]], APART + 1  # EM never parts two equal components
    with surveyed(chunked(X, 1000)) as (table, summary):
        specs = [
            spec_of(summary, POISSON, map(given, starts), tol=1e-4)
            for starts in ([poor], [poor, good], [good, poor])
        ]
        stuck, *restarted = fit_many(table, specs)
    _, rates, scores = plain_em(X, APART, 10)
    assert stuck.lower_bounds[-1] < scores[-1] - 1
    for result in restarted:
        assert_allclose(result.mixture.means, rates, rtol=1e-4)


def test_a_component_gets_acceleration():
    X = counts(OVERLAPPING, 8000)
    with surveyed(chunked(X, 4000)) as (table, summary):
        assert not summary.complete
        spec = spec_of(summary, POISSON, [3], tol=1e-8, max_iter=40)
        fast, plain = fit_many(table, [spec, replace(spec, accelerate=False)])
    weights, rates, scores = plain_em(X, OVERLAPPING, 300)
    assert fast.converged and not plain.converged
    assert len(fast.lower_bounds) <= 10 < len(plain.lower_bounds)
    assert plain.lower_bounds[-1] < fast.lower_bounds[-1]
    assert_allclose(fast.lower_bounds[-1], scores[-1], rtol=0, atol=1e-7)
    assert_allclose(fast.mixture.means, rates, rtol=2e-3)
    assert_allclose(fast.weights, weights, atol=2e-3)


def test_a_component_gets_the_search():
    X = counts(APART, 8000)
    with surveyed(chunked(X, 2000)) as (table, summary):
        (result,) = fit_many(table, [spec_of(summary, POISSON, range(1, 7), criterion="bic")])
    bics = {key: score.figures["bic"] for key, score in result.scores.items()}
    assert list(bics) == [(k, "poisson") for k in range(1, 7)]
    assert result.mixture.k == min(bics, key=bics.get)[0] == 3
    expected = -2 * len(X) * plain_em(X, APART, 10)[2][-1] + (9 + 2) * np.log(len(X))
    assert_allclose(bics[3, "poisson"], expected, rtol=0, atol=0.1)


def test_a_component_has_at_most_twelve_methods():
    methods = {name for name, own in vars(Component).items() if callable(own) and name[0] != "_"}
    assert len(methods) <= 12
    kinds = Component.__subclasses__()
    for kind in [*kinds, *(sub for each in kinds for sub in each.__subclasses__())]:
        assert {
            name for name, own in vars(kind).items() if callable(own) and name[0] != "_"
        } <= methods


@pytest.mark.parametrize("small", [True, False], ids=["numpy", "compiled"])
def test_a_component_works_beside_gaussian_and_categorical_columns(small):
    """Each kind of column parts only one of four clusters from the others."""
    rng, n = np.random.default_rng(3), 3000
    z = rng.integers(4, size=n)
    x, visits = rng.normal(8.0 * (z == 1)), rng.poisson(np.where(z == 2, 25, 4))
    plans = {name: np.where((z == 3) ^ (rng.random(n) < 0.02), "a", "b") for name in "pqr"}
    table = pd.DataFrame({"x": x, "visits": visits, **plans})
    estimator = daskgmm.GaussianMixture(random_state=0)
    with estimator._surveyed(table, None) as (opened, found, _):
        summary = found[None]
        gaussian = ModelType("full").component(1)
        levels = ModelType("full").for_columns(summary.encoding).components[-1]
        model = Model((gaussian, Poisson(1), levels), summary.encoding, small=small)
        (result,) = fit_many(opened, [spec_of(summary, model, [4])])
    normal, rates, proba = result.mixture.parameters.blocks
    joint = np.log(result.weights) + stats.poisson.logpmf(visits[:, None], rates.T)
    joint += stats.norm.logpdf(x[:, None], normal.means.T, np.sqrt(normal.variances.T))
    for column in summary.encoding.slot_table.columns:
        joint += np.log(proba[:, column.slots]).T[(table[column.name] == "b").astype(int)]
    assert_allclose(result.lower_bounds[-1], logsumexp(joint, axis=1).mean(), rtol=1e-10)
    assert adjusted_rand_score(z, joint.argmax(axis=1)) > 0.97


@pytest.mark.parametrize("small", [True, False], ids=["numpy", "compiled"])
def test_offsets_are_added_to_each_rows_log_odds(small):
    model = daskgmm.GaussianMixture(3, random_state=1).fit(ROWS)
    rng, density = np.random.default_rng(1), model._density()
    offsets = np.where(
        rng.random((len(ROWS), 3)) < [0, 0.3, 0.3], -np.inf, rng.normal(size=(len(ROWS), 3))
    )
    parts = zip(model.weights_, model.means_, model.covariances_, strict=True)
    joint = np.array(
        [np.log(w) + stats.multivariate_normal(m, c).logpdf(ROWS) for w, m, c in parts]
    )
    density = replace(density, model=replace(density.model, small=small))
    found = density.evaluate(Rows(ROWS, offsets=offsets), statistics=True, proba=True)
    assert_allclose(found.proba, softmax(joint.T + offsets, axis=1), atol=1e-9)
    assert_allclose(found.statistics.weight, found.proba.sum(axis=0))


def test_what_a_component_lacks_is_refused_by_name():
    component, X, mixture = Poisson(3), counts(APART, 100), given(APART).mixture
    with surveyed(chunked(X, 50)) as (table, _):
        for lacking, ask in {
            "partial_fit": lambda: Stream(MStep(POISSON), 0, None).updated(
                table, mixture, 100, None
            ),
            "attributes": lambda: codec.to_attributes(mixture),
            "scikit-learn": lambda: codec.to_sklearn(mixture),
            "conditional": lambda: mixture.density.condition(X),
            "precisions_init": lambda: component.codec.from_precisions(component, APART, APART),
            "missing values": lambda: mixture.density.impute(Rows(with_holes(X, 0.1), None, True)),
        }.items():
            with pytest.raises(ValueError, match=f"poisson components .*{lacking}"):
                ask()
