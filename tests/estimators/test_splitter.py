import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.stats import norm
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import daskgmm
from daskgmm import BayesianGaussianMixture, GaussianMixtureSearch, GMMFeatureSplitter
from tests.helpers import chunked, frame

TABLE = frame(centres=[[0, 0], [0, 12], [9, 24]], sds=[[1, 1], [1, 1], [3, 1]])[0].assign(note="x")
NAMES = {
    "soft": ["a_0_p", "a_0_z", "a_1_p", "a_1_z"],
    "hard": ["a_component", "a_z"],
    "masked": ["a_0", "a_1"],
}


def splitter(**options):
    return GMMFeatureSplitter(**{"columns": ["a"], "random_state": 0} | options)


def joint(model, x):
    mixture = model.gmms_["a"]
    means, sds = mixture.means_.ravel(), np.sqrt(mixture.covariances_.ravel())
    x = np.reshape(x, (-1, 1))
    return mixture.weights_ * norm.pdf(x, means, sds), (x - means) / sds


def test_soft_output():
    model = splitter().fit(TABLE)
    densities, z = joint(model, TABLE.a.to_numpy())
    p, split = densities / densities.sum(axis=1, keepdims=True), model.transform(TABLE)
    assert_allclose(split[["a_0_p", "a_1_p"]], p, atol=1e-12)
    assert_allclose(split[["a_0_z", "a_1_z"]], p * z, atol=1e-12)


@pytest.mark.parametrize("output", NAMES)
@pytest.mark.parametrize("missing", ["raise", "marginalize"])
def test_names_and_inverse(output, missing):
    table = TABLE if missing == "raise" else TABLE.assign(a=TABLE.a.mask(TABLE.index % 7 == 0))
    lazy = dd.from_pandas(table, npartitions=3)
    model = splitter(output=output, missing=missing).fit(lazy)
    split = model.transform(lazy)
    assert list(split.columns) == [*NAMES[output], "b", "note"] == [*model.get_feature_names_out()]
    assert list(model.transform(lazy, append=True).columns) == ["a", *split.columns]
    for transformed in split, model.transform(lazy, append=True):
        assert_frame_equal(model.inverse_transform(transformed).compute(), lazy.compute())


@pytest.mark.parametrize("output", NAMES)
def test_arrays(output):
    X = TABLE[["b", "a"]].to_numpy()
    model = splitter(output=output, columns=[1]).fit(X)
    split = model.transform(chunked(X))
    assert model.get_feature_names_out()[0] == "x0"
    assert_allclose(split[:, 1:], splitter(output=output).fit_transform(TABLE)[NAMES[output]])
    assert_allclose(model.inverse_transform(split), X, atol=1e-12)


@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.99])
def test_the_cut_is_where_the_probability_reaches_the_threshold(threshold):
    model = splitter().fit(TABLE)
    mixture = model.gmms_["a"]
    ((lower, upper),), _ = joint(model, model.set_threshold(threshold).cut_points_["a"])
    assert_allclose(upper / (lower + upper), threshold)
    assert model.gmms_["a"] is mixture
    with pytest.raises(ValueError, match="threshold"):
        model.set_threshold(2)
    assert model.threshold == threshold


def test_each_component_is_one_interval():
    model, far = splitter(output="hard").fit(TABLE), pd.DataFrame({"a": [-20.0, 0, 9]})
    assert joint(model, -20.0)[0].argmax() == 1
    assert model.transform(far).a_component.tolist() == [0, 0, 1]


def test_a_column_with_one_mode_does_not_split():
    table = pd.DataFrame({"a": np.random.default_rng(0).standard_t(3, 4000)})
    with pytest.warns(UserWarning, match="'a' does not split"):
        model = splitter().fit(table)
    assert model.cut_points_["a"][0] in model.gmms_["a"].means_


@pytest.mark.parametrize(
    "options",
    [
        {"n_components": {"b": 3}},
        {"mixture": GaussianMixtureSearch(range(1, 6), covariance_type="full")},
        {"mixture": BayesianGaussianMixture(6)},
    ],
)
def test_components_by_column(options):
    model = splitter(columns=["a", "b"], **options).fit(TABLE)
    assert model.summary().column.tolist() == ["a", "a", "b", "b", "b"]
    assert_allclose(model.cut_points_["b"], [6, 18], atol=0.5)
    assert model.n_passes_ <= 4


def test_bad_columns():
    with pytest.raises(ValueError, match=r"n_components names \['z'\]"):
        splitter(n_components={"z": 2}).fit(TABLE)
    with pytest.warns(UserWarning, match="'a': it has only 1 value"):
        assert len(splitter().fit(TABLE.assign(a=1)).cut_points_["a"]) == 0
    with pytest.raises(ValueError, match=r"already has.*a_z"):
        splitter(output="hard").fit_transform(TABLE.assign(a_z=0))


def test_output_order_is_the_fitted_one():
    model = splitter(columns=["a", "b"]).fit(TABLE)
    assert_frame_equal(model.transform(TABLE[["note", "b", "a"]]), model.transform(TABLE))


def test_an_unknown_output_set_after_the_fit():
    model = splitter(columns=["a"]).fit(TABLE).set_params(output="sharp")
    with pytest.raises(ValueError, match="'output' parameter"):
        model.transform(TABLE)


@pytest.mark.parametrize("output", NAMES)
@pytest.mark.parametrize("missing", ["skip", "marginalize"])
def test_with_one_component_a_missing_value_is_not_the_mean(output, missing):
    table = pd.DataFrame({"a": [1.0, 2.0, np.nan, 3.0]})
    model = splitter(n_components=1, output=output, missing=missing).fit(table)
    assert_allclose(model.inverse_transform(model.transform(table)).a.astype(float), table.a)


def heaped(seed, n):
    """A reading that is 0 in a third of the rows and -999 in some, and else continuous."""
    rng = np.random.default_rng(seed)
    return np.choose(rng.choice(3, n, p=[0.6, 0.3, 0.1]), [rng.gamma(9, size=n), 0, -999])[:, None]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("output", ["soft", "hard"])
@pytest.mark.parametrize(("seed", "k"), [(1, 2), (2, 3), (3, 4)])
def test_a_component_on_one_value_is_safe_before_a_scaler(seed, k, output, tmp_path):
    X, new = heaped(seed, 600), np.r_[-999, np.linspace(-1, 15, 400)][:, None]
    model = GMMFeatureSplitter(k, output=output, random_state=seed)
    pipeline = make_pipeline(model, StandardScaler(), Ridge()).fit(X, X[:, 0].clip(min=0))
    assert model.transform(X).std(axis=0).min() > 1e-3
    assert abs(pipeline[:2].transform(new)).max() < 50
    assert abs(pipeline.predict(new) - new[:, 0].clip(min=0)).max() < 10
    assert_allclose(model.inverse_transform(model.transform(new)), new, atol=1e-9)
    model.save(tmp_path / "model")
    assert (daskgmm.load(tmp_path / "model").transform(new) == model.transform(new)).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("numbers", [["a"], []])
def test_flags_stay_unsplit_unless_they_are_named(numbers, tmp_path):
    flags = {"yes": TABLE.a > 4, "plan": 1 + (TABLE.b > 6).astype("int8"), "one": 1.0}
    table = TABLE.assign(**flags)[["yes", *numbers, "plan", "one"]]
    GMMFeatureSplitter(random_state=0).fit(table).save(tmp_path / "model")
    model = daskgmm.load(tmp_path / "model")
    split = model.transform(dd.from_pandas(table, npartitions=2)).compute()
    assert list(split) == ["yes", *NAMES["soft"] * len(numbers), "plan", "one"]
    assert list(split) == list(model.get_feature_names_out())
    assert list(model.gmms_) == numbers == list(model.summary().column.unique())
    assert_frame_equal(split[list(flags)], table[list(flags)])
    assert_frame_equal(model.inverse_transform(split), table)
    X = table.to_numpy(float)
    assert_allclose(model.fit_transform(X), split.astype(float))
    assert_allclose(model.inverse_transform(model.transform(X)), X, atol=1e-12)
    for options in {"columns": ["plan"]}, {"n_components": {"plan": 2}}:
        assert "plan_1_p" in GMMFeatureSplitter(**options).fit_transform(table)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("n_values", [3, 40])
def test_a_column_that_the_sample_hardly_has(n_values):
    X = np.random.default_rng(1).normal(size=(400_000, 2))
    X[: n_values // 2, 1] += 20
    X[n_values:, 1] = np.nan
    model = GMMFeatureSplitter(columns=[1], missing="marginalize", random_state=2)
    means = model.fit(chunked(X, 100_000)).gmms_[1].means_.ravel()
    assert_allclose(means, [X[n_values // 2 : n_values, 1].mean(), X[: n_values // 2, 1].mean()])
    assert model.n_passes_ <= 4


@pytest.mark.parametrize("seed", range(3))
def test_a_narrow_mode_inside_a_wide_one(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"a": np.r_[rng.normal(1, 0.03, 150), rng.normal(size=2850)]})
    assert_allclose(splitter(random_state=seed).fit(table).summary()["mean"], [0, 1], atol=0.06)


@pytest.mark.parametrize("output", ["soft", "hard"])
def test_a_negative_value_fails_only_where_the_user_asked_for_logarithms(output):
    rng = np.random.default_rng(5)
    table = pd.DataFrame({"a": rng.lognormal(np.repeat([0, 4], [1500, 500]), 0.6)})
    new = pd.DataFrame({"a": [-3.0, 0.0, 2.0]})
    model = splitter(log_features="auto", output=output).fit(table)
    assert model.log_features_ == ["a"]
    assert_frame_equal(model.transform(new), model.transform(new.clip(lower=0)))
    with pytest.raises(ValueError, match="negative"):
        splitter(log_features=["a"], output=output).fit(table).transform(new)


def test_a_lone_far_value_gets_no_columns():
    table = TABLE[["a"]].assign(a=np.r_[500.0, TABLE.a[1:]])
    with pytest.warns(UserWarning, match="'a': it gets 2 component"):
        model = splitter(n_components=3).fit(table)
    assert list(model.transform(table)) == NAMES["soft"]
    assert_allclose(model.gmms_["a"].lower_bound_, model.gmms_["a"].score(table))
    assert_allclose(model.inverse_transform(model.transform(table)), table, atol=1e-9)


@pytest.mark.filterwarnings("ignore:Column.*(does not split|too few rows)")
@pytest.mark.parametrize("k", [2, 3, 12])
def test_a_column_is_split_alike_whatever_the_other_columns(k):
    rng = np.random.default_rng(1)
    X = rng.laplace(size=(2000, 12))
    X[:, 0] = rng.normal(size=2000) + 2.5 * (rng.random(2000) < 0.2)
    alone, together = (GMMFeatureSplitter(k, random_state=0).fit(X[:, :d]) for d in (2, 12))
    for column in range(2):
        assert_allclose(together.cut_points_[column], alone.cut_points_[column], atol=1e-6)


@pytest.mark.filterwarnings("ignore:Column.*holds only")
@pytest.mark.parametrize("unit", [7.3, 1e-4, 3e9])
@pytest.mark.parametrize(("n", "k"), [(5, 3), (7, 3), (9, 4), (15, 6)])
def test_units_do_not_choose_among_equally_good_cuts(n, k, unit):
    x = np.arange(float(n))[:, None]
    plain, scaled = (GMMFeatureSplitter(k, random_state=0).fit(x * each) for each in (1, unit))
    assert_allclose(scaled.cut_points_[0] / unit, plain.cut_points_[0], rtol=1e-6)
