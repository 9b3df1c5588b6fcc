"""Plots of models with categories and amounts, profiles and explanations."""

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.stats import chi2, norm

from daskgmm import GaussianMixture, GMMClassifier, GMMFeatureSplitter, GMMOutlierDetector, plot
from tests.plot.test_plot import assert_same_rows, inside, points, regions, scatters
from tests.tables import blobs, customers

TABLE, LABELS = customers(900)
SPENDERS, PAIR = TABLE[TABLE["spend"] > 0], ["age", "spend"]
NOTE = f"not drawn: {1 - len(SPENDERS) / len(TABLE):.0%} of rows, with spend ≤ 0"
OPTIONS = {"log_features": ["spend"], "missing": "marginalize", "random_state": 0}


@pytest.fixture(scope="module")
def model():
    return GaussianMixture(3, **OPTIONS).fit(TABLE)


@pytest.fixture(scope="module")
def detector():
    return GMMOutlierDetector(3, threshold=0.95, **OPTIONS).fit(TABLE)


def texts(ax):
    return [text.get_text() for text in ax.get_yticklabels()]


def bars(ax):
    return [bar.get_width() for bar in ax.patches]


def assert_spend_goes_up(ax):
    assert (ax.get_xscale(), ax.get_yscale(), ax.get_ylabel()) == ("linear", "log", "spend")
    assert ax.get_title("right") == NOTE
    assert_same_rows(points(ax), SPENDERS[PAIR])


def test_clusters_of_an_amount_are_on_a_log_axis(model):
    ax = plot.clusters(model, TABLE, PAIR)
    assert_spend_goes_up(ax)
    for j, drawn in enumerate(scatters(ax)):
        assert_same_rows(drawn.get_offsets(), SPENDERS[PAIR][model.predict(SPENDERS) == j])
    for j, ring in enumerate(ax.lines[1::2]):
        offsets = np.c_[ring.get_xdata(), np.log(ring.get_ydata())] - model.means_[j, :2]
        squares = (offsets @ np.linalg.inv(model.covariances_[j, :2, :2]) * offsets).sum(axis=1)
        np.testing.assert_allclose(chi2.cdf(squares, 2), 0.95)


def test_a_component_of_zeros_has_no_ellipses():
    table = TABLE.assign(spend=TABLE["spend"] * (LABELS > 0))
    ax = plot.clusters(GaussianMixture(3, **OPTIONS).fit(table), table, PAIR)
    assert [text.get_text() for text in ax.texts] == ["1", "2"]


def test_on_mixed_axes_zeros_are_hollow_or_counted(model):
    ax = plot.clusters(GaussianMixture(**OPTIONS).fit(TABLE), TABLE)
    solid = [each for each in scatters(ax) if len(each.get_facecolor())]
    assert len(points(ax)) == len(TABLE)
    assert sum(len(each.get_offsets()) for each in solid) == len(SPENDERS)
    assert plot.density(model, TABLE).get_title("right") == NOTE


def test_the_density_of_an_amount_is_that_of_the_rows_above_zero(model):
    ax = plot.density(model, TABLE, "spend", bins=9)
    assert (ax.get_xscale(), ax.get_title("right")) == ("log", NOTE)
    (x, total), shares = ax.lines[0].get_data(), model.weights_ * (1 - model.zero_proba_["spend"])
    parts = norm.pdf(np.log(x)[:, None], model.means_[:, 1], model.covariances_[:, 1, 1] ** 0.5)
    np.testing.assert_allclose(total, parts @ shares / shares.sum())
    heights, edges = np.histogram(np.log(SPENDERS["spend"]), 9, density=True)
    np.testing.assert_allclose(ax.patches[0].get_data().values, heights)
    np.testing.assert_allclose(ax.patches[0].get_data().edges, np.exp(edges))

    ax, draws = plot.density(model, TABLE, PAIR), model.sample(6000, as_frame=True)[0]
    assert_spend_goes_up(ax)
    draws = draws.loc[draws["spend"] > 0, PAIR].to_numpy()
    inner = np.cumsum([inside(band, draws).mean() for band in regions(ax)[::-1]])
    np.testing.assert_allclose(inner, [0.25, 0.5, 0.75, 0.9, 0.99], atol=0.03)


def test_counts_on_a_log_axis_leave_no_gaps():
    X = np.arange(1.0, 301).repeat(3)[:, None]
    ax = plot.density(GaussianMixture(log_features=[0]).fit(X), X)
    heights, edges, _ = ax.patches[0].get_data()
    np.testing.assert_allclose(edges[[0, 1, 2, -1]], [0.5, 1.5, 2.5, 300.5])
    np.testing.assert_allclose(heights * np.diff(np.log(edges)), np.diff(edges) / 300)


def test_a_number_after_a_category_is_found(model):
    ax = plot.density(model, TABLE, "score", bins=9)
    np.testing.assert_allclose(ax.patches[0].get_data().edges, np.histogram(TABLE["score"], 9)[1])
    assert (ax.get_xscale(), ax.get_title("right")) == ("linear", "")


def test_regions_agree_with_predictions(detector):
    rng = np.random.default_rng(1)
    grid = np.c_[rng.uniform(16, 54, 2000), np.exp(rng.uniform(3, 7.5, 2000))]
    rows = pd.DataFrame(grid, columns=PAIR).reindex(columns=TABLE.columns)
    classifier = GMMClassifier(**OPTIONS).fit(TABLE, LABELS)
    for model, verdicts in (classifier, [0, 1, 2]), (detector, [1, -1]):
        ax = plot.boundary(model, TABLE)
        assert_spend_goes_up(ax)
        for verdict, region in zip(verdicts, regions(ax), strict=True):
            assert (inside(region, grid) == (model.predict(rows) == verdict)).mean() > 0.995


def test_scores_count_every_row_even_if_all_amounts_are_zero(detector):
    for table in TABLE, TABLE.assign(spend=0.0):
        counts = [each.get_data().values.sum() for each in plot.scores(detector, table).patches]
        assert counts == [(detector.predict(table) == verdict).sum() for verdict in (1, -1)]


def test_split_follows_a_logged_column():
    splitter = GMMFeatureSplitter(2, columns=["spend"], **OPTIONS).fit(TABLE)
    ax, (cut,) = plot.split(splitter, TABLE), splitter.cut_points_["spend"]
    assert (ax.get_xscale(), ax.get_title("right")) == ("log", NOTE)
    assert ax.lines[-1].get_xdata()[0] == cut
    assert texts(ax)[1] == f"part 0\n{(TABLE['spend'] < cut).mean():.0%}"
    x, curve = ax.lines[1].get_data()
    assert np.log(x[curve.argmax()]) == pytest.approx(
        splitter.gmms_["spend"].means_.max(), abs=0.03
    )
    with pytest.raises(ValueError, match="negative value"):
        plot.split(splitter, TABLE.assign(spend=-1.0))


def test_profile_gives_each_cluster_its_most_telling_columns(model):
    clusters = model.predict(TABLE)
    table = TABLE.assign(flag=(clusters == 0) * (TABLE["score"] > 0) * 1)
    ax, own = (
        plot.profile(model, table, ["plan", "age", "flag", "region"], top=3),
        table[clusters == 0],
    )
    first = texts(ax).index(f"Cluster 0: {len(own) / len(table):.0%} of rows")
    basic = [(rows["plan"] == "basic").mean() for rows in (own, table)]
    assert texts(ax)[first + 1 : first + 4] == [
        f"median age: {own['age'].median():.3g} (all: {table['age'].median():.3g})",
        f"plan is basic: {basic[0]:.0%} (all: {basic[1]:.0%})",
        f"mean flag: {own['flag'].mean():.3g} (all: {table['flag'].mean():.3g})",
    ]
    at = {round(bar.get_center()[1], 1): bar.get_width() for bar in ax.patches}
    assert at[ax.get_yticks()[first + 2]] == pytest.approx(basic[0] - basic[1])


def test_profile_of_many_clusters_noise_and_times():
    table = blobs(600)[0]
    table["day"] = pd.Timestamp("2020") + pd.to_timedelta((table["a"] > 3) * 31, "D")
    table["wait"] = pd.to_timedelta((table["b"] > 3) * 90, "s")
    table["year"] = 1989 + (table["a"] > 3) * 12
    table.loc[:29, ["a", "b"]] = np.random.default_rng(0).uniform(-40, 40, (30, 2))
    model = GaussianMixture(3, noise=True, columns=["a", "b"], random_state=0).fit(table)
    lines = texts(plot.profile(model, table, top=5))
    assert "median year: 2001 (all: 1989)" in lines
    assert "median day: 2020-02-01 (all: 2020-01-01)" in lines
    assert "median wait: 00:01:30 (all: 00:00:00)" in lines
    assert sum(line.startswith("Noise: ") for line in lines) == 1
    line = np.arange(140.0)[:, None] % 14 * 50 + np.random.default_rng(0).normal(size=(140, 1))
    model = GaussianMixture(14, covariance_type="tied", random_state=0).fit(line)
    assert texts(plot.profile(model, line))[-1] == "and 2 more, with 14% of rows"
    assert texts(plot.profile(GaussianMixture().fit(line), line))[1] == "much like all rows"


@pytest.mark.parametrize(
    "convert",
    [lambda row: row, lambda row: row.iloc[0], pl.from_pandas, lambda row: dd.from_pandas(row, 1)],
)
def test_explanation_draws_explain(model, detector, convert):
    row = SPENDERS.head(1).assign(spend=1e6, score=np.nan)
    for estimator in model, detector:
        ax, why = plot.explanation(estimator, convert(row)), estimator.explain(row).iloc[0]
        assert bars(ax) == pytest.approx(
            sorted(why.filter(like="_surprise").dropna(), reverse=True)
        )
        assert texts(ax)[0] == f"spend: 1,000,000 (expected {why['spend_expected']:.3g})"
        assert f"plan: {row['plan'].iloc[0]} (expected {why['plan_expected']})" in texts(ax)
        assert texts(ax)[-1].startswith("score: missing")


def test_explanation_of_an_array_row():
    X = blobs(300)[0].to_numpy()
    ax = plot.explanation(GaussianMixture(3, random_state=0).fit(X), np.array([0.0, 30.0]), top=1)
    assert [text[:7] for text in texts(ax)] == ["x1: 30 "]


def test_users_text_is_drawn_as_typed():
    levels = np.array(["$\\nonsense$", "_a", "$x$"])
    table = blobs(300)[0].set_axis(["$a_b$", "_b"], axis=1)
    table["$kind$"] = pd.Categorical(levels[blobs(300)[1]])
    table["$\\cost$"] = TABLE["spend"]
    model = GaussianMixture(3, log_features=["$\\cost$"], random_state=0).fit(table)
    drawn = plot.profile(model, table), plot.explanation(model, table.head(1))
    for ax in *drawn, plot.density(model, table, "$\\cost$"):
        ax.figure.canvas.draw()  # as mathematics, some would raise
    assert all(any(f"$kind$ is {level}:" in text for text in texts(drawn[0])) for level in levels)
    assert not any(text.get_parse_math() for ax in drawn for text in ax.get_yticklabels())


def test_bad_calls_say_what_to_do_and_leave_no_figure(model, detector):
    classes = GaussianMixture(2, columns=["plan", "region"], random_state=0).fit(TABLE)
    for message, function, *arguments in [
        ("'plan' is categorical.*plot.profile", plot.density, model, TABLE, "plan"),
        ("'plan' is categorical", plot.clusters, model, TABLE, ["age", "plan"]),
        ("has 0.*plot.profile", plot.clusters, classes, TABLE),
        ("has 0.*plot.profile", plot.density, classes, TABLE),
        ("0 on a log axis", plot.clusters, model, TABLE.assign(spend=0.0), PAIR),
        ("one row, but got several", plot.explanation, model, TABLE),
        ("no row to draw", plot.explanation, detector, TABLE[:0]),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*arguments)
    with pytest.raises(ValueError, match="top must"):
        plot.profile(model, TABLE, top=0)
    assert not plt.get_fignums()
    assert any(" is " in text for text in texts(plot.profile(classes, TABLE)))
