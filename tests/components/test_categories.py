"""Categorical columns, beside numbers and alone."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from sklearn.metrics import adjusted_rand_score

import daskgmm
from benchmarks.data import latent_classes
from daskgmm import (
    BayesianGaussianMixture,
    GaussianMixture,
    GaussianMixtureSearch,
    GMMClassifier,
    GMMOutlierDetector,
)
from daskgmm._encoding.levels import MAX_LEVELS, Factorized, Levels
from tests.helpers import counted, write_parts
from tests.tables import PLANS, blobs, choose, customers, log_density, log_joint, punched

TABLE, LABELS = customers()
TABLE = TABLE.drop(columns="spend")
TEXT = TABLE.astype({"plan": object, "region": int})
NAMED = {"categorical_features": ["plan", "region"], "random_state": 0}


@pytest.fixture(scope="module")
def model():
    return GaussianMixture(3, random_state=0).fit(TABLE)


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical", "VEV", "EEI", "factor"])
@pytest.mark.parametrize("missing_values", [False, True])
def test_scores_follow_from_the_attributes(kind, missing_values):
    table = punched(TABLE, 0.1 * missing_values)
    model = GaussianMixture(3, covariance_type=kind, missing="marginalize", random_state=0)
    assert adjusted_rand_score(LABELS, model.fit_predict(table)) > 0.9
    joint = log_joint(model, table[:60])
    assert_allclose(model.score_samples(table[:60]), logsumexp(joint, axis=1), rtol=1e-9)
    assert_allclose(model.predict_proba(table[:60]), softmax(joint, axis=1), atol=1e-9)
    assert_allclose(model.lower_bound_, model.score(table), atol=1e-4)
    assert_allclose(model.category_proba_["plan"], 0.1 + 0.7 * np.eye(3), atol=0.05)


def test_attributes_and_summary(model):
    assert {name: list(own) for name, own in model.categories_.items()} == {
        "plan": list(PLANS),
        "region": [10, 20, 30, 40],
    }
    assert (model.means_.shape, model.covariances_.shape) == ((3, 2), (3, 2, 2))
    assert model.n_features_in_ == 4
    summary = model.summary()
    assert summary.plan_level.tolist() == list(PLANS)
    assert_allclose(summary.plan_share, 0.8, atol=0.03)
    assert_allclose(summary.age_mean, [20, 35, 50], atol=0.2)


def test_one_component_has_the_shares_of_the_levels():
    proba = GaussianMixture().fit(TABLE).category_proba_["region"]
    assert_allclose(proba[0], TABLE.region.value_counts(normalize=True).sort_index())


def test_bic_counts_the_parameters(model):
    n_parameters = 2 + 3 * (2 + 3) + 3 * (2 + 3)
    expected = -2 * model.score(TABLE) * len(TABLE) + n_parameters * np.log(len(TABLE))
    assert_allclose(model.bic(TABLE), expected)


def plain_latent_class_em(codes, resp, n_steps=300):
    indicators = np.hstack([np.eye(own.max() + 1)[own] for own in codes.T])
    for _ in range(n_steps):
        proba = resp.T @ indicators / resp.sum(axis=0)[:, None]
        joint = indicators @ np.log(proba + 1e-300).T + np.log(resp.mean(axis=0))
        resp = softmax(joint, axis=1)
    return logsumexp(joint, axis=1).sum()


@pytest.mark.parametrize("seed", range(3))
def test_latent_classes_reach_the_maximum_likelihood(seed):
    codes, labels = latent_classes(seed, 1500, n_columns=7, n_levels=3, k=3)
    model = GaussianMixture(3, categorical_features=range(7), random_state=seed).fit(codes)
    assert model.means_.shape == (3, 0)
    assert model.score(codes) * 1500 > plain_latent_class_em(codes, np.eye(3)[labels]) - 0.5


def test_the_search_and_the_bayesian_mixture_count_latent_classes():
    codes, labels = latent_classes(0, 4000, n_columns=8, n_levels=4, k=3, sharpness=2)
    options = {"categorical_features": range(8), "random_state": 0}
    search = GaussianMixtureSearch(range(1, 6), **options).fit(codes)
    assert search.best_params_["n_components"] == 3
    assert search.results_.n_parameters.tolist() == [25 * k - 1 for k in range(1, 6)]
    bayes = BayesianGaussianMixture(7, **options).fit(codes)
    assert (bayes.weights_ > 0.01).sum() == 3
    assert adjusted_rand_score(labels, bayes.predict(codes)) > 0.9


@pytest.mark.parametrize(
    "model",
    [GaussianMixture(3), BayesianGaussianMixture(6), GaussianMixtureSearch(range(1, 6))],
    ids=lambda model: type(model).__name__,
)
def test_segments_that_differ_only_in_their_categories(model):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=3000)
    table = pd.DataFrame(rng.normal(size=(3000, 6))).add_prefix("x")
    for i in range(5):
        table[f"c{i}"] = pd.Categorical(choose(rng, (0.05 + 0.85 * np.eye(3))[labels]))
    assert adjusted_rand_score(labels, model.set_params(random_state=0).fit_predict(table)) > 0.95


@pytest.mark.parametrize("n_levels", [2, 40, 600])
def test_unrelated_categories_leave_the_clusters_alone(n_levels):
    table, labels = blobs(6000)
    for i, codes in enumerate(np.random.default_rng(1).integers(n_levels, size=(4, 6000))):
        table[f"c{i}"] = pd.Categorical(codes)
    assert adjusted_rand_score(labels, GaussianMixture(3, random_state=0).fit_predict(table)) > 0.97


def own_categories(part):
    """Each partition lists only its own levels, in its own order."""
    return part.astype({"plan": pd.CategoricalDtype(part.plan.dropna().unique()[::-1].tolist())})


FORMS = {
    "text": lambda: TEXT,
    "strings": lambda: TEXT.convert_dtypes(),
    "arrow types": lambda: TEXT.convert_dtypes(dtype_backend="pyarrow"),
    "arrow dictionary": lambda: pa.table(TABLE).to_pandas(types_mapper=pd.ArrowDtype),
    "floats": lambda: TEXT.astype({"region": "float32"}),
    "unused and reordered": lambda: TABLE.assign(
        plan=TABLE.plan.cat.set_categories(["team", "gone", "basic", "pro"])
    ),
    "polars": lambda: pl.from_pandas(TEXT),
    "polars categorical": lambda: pl.from_pandas(TEXT).cast({"plan": pl.Categorical}),
    "polars enum": lambda: pl.from_pandas(TEXT).cast({"plan": pl.Enum(PLANS[::-1].tolist())}),
    "arrow": lambda: pa.table(TABLE),
    "dask": lambda: dd.from_pandas(TEXT, 4),
    "unknown categories": lambda: dd.from_pandas(TEXT, 4).astype({"plan": "category"}),
    "own categories": lambda: dd.from_pandas(TEXT, 30, sort=False).map_partitions(own_categories),
    "empty partitions": lambda: dd.concat([dd.from_pandas(t, 1) for t in (TEXT[:0], TEXT)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_gives_the_same_model(model, form):
    table = FORMS[form]()
    other = GaussianMixture(3, **NAMED).fit(table)
    for name in "plan", "region":
        assert other.categories_[name].tolist() == model.categories_[name].tolist()
        assert_allclose(other.category_proba_[name], model.category_proba_[name], atol=1e-6)
    assert_allclose(np.asarray(model.score_samples(table)), model.score_samples(TABLE))


@pytest.mark.parametrize("form", ["arrow dictionary", "polars enum", "arrow", "unknown categories"])
def test_a_categorical_type_needs_no_listing(form):
    assert "plan" in GaussianMixture().fit(FORMS[form]()).categories_


@pytest.mark.parametrize("declared", [[0, 2], [-4, -2], [True, False, True, False]])
def test_arrays(model, declared):
    objects = TEXT.to_numpy()
    codes = TEXT.assign(plan=TABLE.plan.cat.codes).to_numpy(float)
    for X in objects, codes, da.from_array(codes, (700, 4)), objects.tolist():
        other = GaussianMixture(3, categorical_features=declared, random_state=0).fit(X)
        assert_allclose(other.category_proba_[0], model.category_proba_["plan"], atol=1e-6)
        assert_allclose(other.score(X), model.score(TABLE))


@pytest.mark.parametrize(
    "levels",
    [
        [False, True],
        [2**60, 2**60 + 1],
        pd.to_datetime(["2020-01-01", "2021-01-01"]),
        pd.IntervalIndex.from_breaks([0, 1, 2]),
    ],
    ids=["booleans", "large integers", "dates", "intervals"],
)
def test_other_kinds_of_levels_are_fitted_drawn_and_saved(levels, tmp_path):
    table = TABLE[["age"]].assign(kind=pd.Series(levels).array.take(LABELS % 2))
    model = GaussianMixture(3, categorical_features="kind", random_state=0).fit(table)
    model.save(tmp_path / "model")
    loaded = daskgmm.load(tmp_path / "model")
    assert loaded.categories_["kind"].tolist() == list(levels)
    assert_allclose(loaded.category_proba_["kind"][:, 1], [0, 1, 0], atol=0.01)
    assert_array_equal(loaded.score_samples(table), model.score_samples(table))
    assert loaded.sample(5, as_frame=True)[0].dtypes.equals(table.dtypes)


def test_levels_take_no_pass_of_their_own(tmp_path):
    table, _ = customers(150_000)
    table = table.astype({"plan": str}).drop(columns=["spend", "region"])
    table.loc[77_777, "plan"] = "once"
    lazy, reads = counted(table)
    model = GaussianMixture(3, categorical_features=["plan"], cache_size=0).fit(lazy)
    assert "once" in model.categories_["plan"]
    assert len(reads) == 6 * model.n_passes_ <= 6 * (1 + model.n_iter_)


def test_schedulers_give_the_same_bits(client, tmp_path):
    table = write_parts(punched(customers(140_000)[0], 0.01), tmp_path / "table")
    model = GaussianMixture(3, log_features=["spend"], missing="marginalize", **NAMED)
    on_cluster = model.fit(table).summary()
    with dask.config.set(scheduler="synchronous"):
        pd.testing.assert_frame_equal(model.fit(table).summary(), on_cluster, check_exact=True)


def test_weights_count_as_rows():
    weights = np.random.default_rng(0).integers(4, size=len(TABLE))
    table = TEXT.assign(plan=TEXT.plan.where(weights > 0, "never counted"))
    weighted = GaussianMixture(3, **NAMED).fit(table, sample_weight=weights)
    repeated = GaussianMixture(3, **NAMED).fit(table.loc[table.index.repeat(weights)])
    assert list(weighted.categories_["plan"]) == list(PLANS)
    assert_allclose(weighted.category_proba_["plan"], repeated.category_proba_["plan"], atol=1e-6)


def test_a_missing_level_is_a_missing_value():
    table = TEXT.copy()
    table.loc[:9, "plan"] = None
    table.loc[10, ["plan", "age"]] = "only here", np.nan
    with pytest.raises(ValueError, match="'plan', 'age' has missing values"):
        GaussianMixture(3, **NAMED).fit(table)
    skipping = GaussianMixture(3, missing="skip", **NAMED).fit(table)
    assert list(skipping.categories_["plan"]) == list(PLANS)
    assert_allclose(skipping.means_, GaussianMixture(3, **NAMED).fit(table[11:]).means_)


def test_undeclared_text_is_refused_with_both_cures():
    with pytest.raises((TypeError, ValueError), match=r"'plan'.*decimal=.*categorical_features"):
        GaussianMixture(categorical_features="from_dtype").fit(TEXT)
    with pytest.raises(TypeError, match=r"'plan'.*categorical_features"):
        GaussianMixture(categorical_features=None).fit(TABLE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categorical_features": ["plna"]}, "names 'plna'"),
        ({"categorical_features": ["plan"], "columns": ["age"]}, "list it in `columns`"),
        ({"categorical_features": [True]}, "needs 4 values"),
        ({"log_features": ["region"]}, "'region' is categorical, and in log_features"),
    ],
)
def test_bad_declarations_are_refused_before_any_scan(options, message):
    lazy, reads = counted(TABLE)
    with pytest.raises(ValueError, match=message):
        GaussianMixture(**options).fit(lazy)
    assert not reads


def test_levels_of_another_kind_are_refused(model):
    with pytest.raises(
        ValueError, match=r"'region' holds '\d0', but its fitted levels are such as 10"
    ):
        model.predict(TEXT.astype({"region": str}))
    mixed = TEXT.assign(region=TEXT.region.astype(object).mask(LABELS == 0, "10"))
    with pytest.raises(ValueError, match="'region' mixes levels"):
        GaussianMixture(**NAMED).fit(mixed)


@pytest.mark.parametrize("n", [100, 60_000])
def test_an_identifier_is_refused_by_name(n):
    table = dd.from_pandas(blobs(n)[0].assign(customer=np.arange(n).astype(str)), 2)
    with pytest.raises(ValueError, match=r"'customer'.*as an ID's"):
        GaussianMixture(categorical_features=["customer"]).fit(table)


def test_rare_levels_are_pooled():
    table, labels = blobs(40_000)
    table["shop"] = np.random.default_rng(0).zipf(1.3, len(table))
    model = GaussianMixture(3, categorical_features=["shop"], random_state=0)
    assert adjusted_rand_score(labels, model.fit_predict(dd.from_pandas(table, 5))) > 0.98
    assert len(model.categories_["shop"]) == MAX_LEVELS
    assert set(range(1, 100)) <= set(model.categories_["shop"])
    # The listed levels and one for all others make a distribution.
    levels = pd.DataFrame({"a": np.nan, "b": np.nan, "shop": [*model.categories_["shop"], -1]})
    total = np.exp(model.set_params(missing="marginalize").score_samples(levels)).sum()
    assert_allclose(total, 1, atol=0.01)


@given(st.lists(st.lists(st.sampled_from([1, 2.0, True, 7.5, None]), max_size=8), min_size=1))
def test_tallies_of_blocks_join(blocks):
    tallies = [Factorized.of(pd.Series(block, dtype=object), "x").tally(None) for block in blocks]
    joined = Levels.join(tallies)
    expected = pd.Series([x for block in blocks for x in block], dtype=float).value_counts()
    assert dict(zip(joined.keys, joined.weights, strict=True)) == expected.to_dict()


@pytest.mark.parametrize("n_rare", [1, 20, 100])
def test_a_rare_level_never_overrules_the_other_columns(n_rare):
    (table, labels), (new, truth) = blobs(20_000), blobs(2000, seed=1)
    table["kind"] = np.where(np.arange(len(table)) % 2, "odd", "even")
    table.loc[np.flatnonzero(labels == 0)[:n_rare], "kind"] = "rare"
    options, new = {"categorical_features": ["kind"], "random_state": 0}, new.assign(kind="rare")
    assert GMMClassifier(**options).fit(table, labels).score(new, truth) > 0.98
    assert adjusted_rand_score(truth, GaussianMixture(3, **options).fit(table).predict(new)) > 0.95


def test_an_unseen_level_says_nothing():
    unseen, missing = TEXT.assign(plan="new"), TEXT.assign(plan=None)
    for model in GaussianMixture(3), BayesianGaussianMixture(4), GMMClassifier():
        model.set_params(missing="marginalize", **NAMED).fit(TEXT, LABELS)
        assert_allclose(model.predict_proba(unseen), model.predict_proba(missing), atol=1e-12)


@pytest.mark.parametrize("options", [{}, {"novelty": True}, {"n_components": 3}])
def test_an_unseen_level_is_as_odd_as_the_data_suggests(options):
    (table, _), (new, _), rng = blobs(5000), blobs(500, seed=1), np.random.default_rng(2)
    table = table.assign(plan=rng.choice(PLANS, 5000), shop=rng.zipf(1.4, 5000))
    detector = GMMOutlierDetector(categorical_features=["plan", "shop"], random_state=0, **options)
    detector.fit(table)
    assert (detector.predict(new.assign(plan="new", shop=1)) < 0).mean() > 0.99
    assert (detector.predict(new.assign(plan="pro", shop=-1)) < 0).mean() < 0.04


def test_the_classifier_is_naive_bayes_on_categories():
    codes, labels = latent_classes(0, 20_000, n_columns=4, n_levels=3, k=3, sharpness=0.3)
    model = GMMClassifier(categorical_features=range(4)).fit(codes, labels)
    joint = np.log(np.bincount(labels) / len(labels)) + sum(
        np.log(pd.crosstab(own, labels, normalize="columns").to_numpy())[own] for own in codes.T
    )
    assert_allclose(model.predict_proba(codes), softmax(joint, axis=1), atol=2e-3)


def test_many_classes_in_small_partitions_and_few_labels():
    lazy = dd.from_pandas(TEXT.assign(y=LABELS + 3 * (np.arange(len(TEXT)) % 20)), 30)
    assert list(GMMClassifier(**NAMED).fit(lazy, "y").categories_["plan"]) == list(PLANS)
    few = np.where(np.arange(len(TEXT)) < 15, LABELS, -1)
    assert GMMClassifier(semi_supervised=True, **NAMED).fit(TEXT, few).score(TEXT, LABELS) > 0.99


def test_a_template_may_declare_the_columns():
    model = GMMClassifier(mixture=GaussianMixture(**NAMED)).fit(TEXT, LABELS)
    assert list(model.gmms_[0].categories_) == ["plan", "region"]


def test_partial_fit_learns_new_levels(tmp_path):
    later = TEXT.assign(plan=TEXT.plan.mask(LABELS == 1, "added"))
    model = GaussianMixture(3, **NAMED).partial_fit(TEXT[:1000])
    for batch in later[1000:2000], later[:0], dd.from_pandas(later[2000:], 2):
        model.save(tmp_path / "model")
        model = daskgmm.load(tmp_path / "model").partial_fit(batch)
    whole = GaussianMixture(3, **NAMED).fit(pd.concat([TEXT[:1000], later[1000:]]))
    assert list(model.categories_["plan"]) == ["added", *PLANS]
    assert_allclose(model.category_proba_["plan"], whole.category_proba_["plan"], atol=2e-3)


@pytest.mark.parametrize("kind", [GaussianMixture, BayesianGaussianMixture])
def test_a_warm_start_takes_other_levels(kind):
    model = kind(3, warm_start=True, **NAMED).fit(TEXT)
    model.fit(TEXT.replace({"plan": {"pro": "plus"}}))
    assert list(model.categories_["plan"]) == ["basic", "plus", "team"]
    assert_allclose(model.category_proba_["plan"].max(axis=1), 0.8, atol=0.03)
    with pytest.raises(ValueError, match="A warm start keeps"):
        model.set_params(log_features=["age"]).fit(TEXT)


@pytest.mark.parametrize(
    "options",
    [
        {"init_params": "kmeans"},
        {"init_params": "k-means++", "n_init": 3},
        {"init_params": "random", "n_init": 3},
        {"means_init": [[20, 0], [35, 6], [50, 0]]},
        {
            "means_init": [[20, 0], [35, 6], [50, 0]],
            "weights_init": [0.3, 0.3, 0.4],
            "precisions_init": [np.eye(2)] * 3,
            "accelerate": False,
            "reg_covar": 1e-6,
        },
    ],
)
def test_other_starts(model, options):
    other = GaussianMixture(3, random_state=0, **options).fit(TABLE)
    assert_allclose(other.score(TABLE), model.score(TABLE), atol=1e-4)


def test_probabilities_set_by_hand_are_the_model():
    model = GaussianMixture(3, random_state=0).fit(TABLE)
    model.category_proba_["plan"] = np.full((3, 3), 1 / 3)
    assert_allclose(model.score_samples(TABLE[:9]), log_density(model, TABLE[:9]))
    model.category_proba_["plan"] = np.ones((3, 3))
    with pytest.raises(ValueError, match=r"category_proba_\['plan'\] should hold"):
        model.predict(TABLE)


def test_a_single_level_is_called_constant_and_sklearn_has_no_equivalent(model):
    with pytest.warns(UserWarning, match="'plan' is constant"):
        GaussianMixture(**NAMED).fit(TEXT.assign(plan="pro"))
    with pytest.raises(ValueError, match="scikit-learn has no categories"):
        model.to_sklearn()


def test_nulls_in_an_arrow_dictionary_are_missing_values():
    table = punched(TABLE, 0.2)
    ours, theirs = (GaussianMixture(missing="marginalize").fit(t) for t in (table, pa.table(table)))
    assert_allclose(theirs.category_proba_["plan"], ours.category_proba_["plan"])
    classifier = GMMClassifier(columns=["age"], missing="skip").fit(pa.table(table), "plan")
    assert_allclose(
        classifier.priors_, GMMClassifier(**classifier.get_params()).fit(table, "plan").priors_
    )


def test_a_rare_level_that_recurs_in_normal_rows_is_normal(tmp_path):
    (table, _), (new, _) = blobs(10_000), blobs(500, seed=1)
    table["plan"] = pd.Categorical(
        np.where(np.arange(10_000) < 15, "rare", PLANS[np.arange(10_000) % 3])
    )
    GMMOutlierDetector(novelty=True, random_state=0).fit(table).save(tmp_path / "model")
    detector = daskgmm.load(tmp_path / "model")
    assert (detector.predict(new.assign(plan="rare")) < 0).mean() < 0.15
    assert (detector.predict(new.assign(plan="new")) < 0).all()


def test_an_ordered_category_keeps_its_order_as_levels_come():
    order = pd.CategoricalDtype(PLANS[::-1], ordered=True)
    model = GaussianMixture(**NAMED).fit(TABLE.astype({"plan": order}))
    drawn = model.partial_fit(TEXT.assign(plan="added")).sample(5, as_frame=True)[0]
    assert drawn.plan.dtype == pd.CategoricalDtype([*PLANS[::-1], "added"], ordered=True)


def test_a_search_names_a_column_with_too_many_levels_for_its_rows():
    table, _ = blobs(2000)
    table["store"] = pd.Categorical(np.random.default_rng(0).integers(400, size=len(table)))
    with pytest.warns(UserWarning, match="'store' has 39. levels on 2,000 rows"):
        GaussianMixtureSearch(range(1, 6), covariance_type="diag", random_state=0).fit(table)


def test_without_regularisation_latent_classes_have_the_plain_frequencies():
    answers = np.array(
        [[0, 0, 0, 0]] * 6 + [[0, 1, 0, 0]] * 2 + [[1, 2, 1, 1]] * 3 + [[1, 2, 2, 1]]
    )
    model = GaussianMixture(2, categorical_features=range(4), reg_covar=0, random_state=5).fit(
        answers
    )
    _, counts = np.unique(answers, axis=0, return_counts=True)
    assert model.score(answers) == pytest.approx(counts @ np.log(counts / 12) / 12, abs=1e-7)
