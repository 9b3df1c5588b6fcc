import subprocess
import sys

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import PathCollection
from matplotlib.colors import to_hex
from matplotlib.contour import ContourSet
from scipy.stats import chi2, norm, ortho_group
from sklearn.datasets import make_circles
from sklearn.exceptions import NotFittedError
from sklearn.metrics import silhouette_score

from benchmarks.data import blobs
from daskgmm import (
    BayesianGaussianMixture,
    GaussianMixture,
    GaussianMixtureSearch,
    GMMClassifier,
    GMMClusterer,
    GMMFeatureSplitter,
    GMMOutlierDetector,
    plot,
)
from tests.helpers import TYPES, chunked, counted, frame, matrices, with_holes

TABLE, LABELS = frame(sizes=(200,) * 3, centres=[[0, 0, 0], [11, 1, 9], [22, 12, -9]])
PAIR = ["a", "b"]


@pytest.fixture(scope="module")
def model():
    return GaussianMixture(3, columns=PAIR, random_state=0).fit(TABLE)


@pytest.fixture(scope="module")
def search():
    return GaussianMixtureSearch([4, 1, 3], covariance_type=["full", "diag"], random_state=0).fit(
        TABLE
    )


@pytest.fixture(scope="module")
def classifier():
    return GMMClassifier(columns=PAIR, random_state=0).fit(TABLE, LABELS)


@pytest.fixture(scope="module")
def detector():
    return GMMOutlierDetector(3, threshold=0.95, columns=PAIR, random_state=0).fit(TABLE)


@pytest.fixture(scope="module")
def splitter():
    return GMMFeatureSplitter(3, columns=["a", "c"], random_state=0).fit(TABLE)


def scatters(ax):
    return [each for each in ax.collections if isinstance(each, PathCollection)]


def points(ax):
    return np.concatenate([each.get_offsets().data for each in scatters(ax)])


def regions(ax):
    filled = [each for each in ax.collections if isinstance(each, ContourSet) and each.filled]
    return [path for each in filled for path in each.get_paths()]


def inside(path, rows):
    """By the even-odd rule, so that a region's holes are outside it."""
    return sum(type(path)(ring).contains_points(rows) for ring in path.to_polygons()) % 2 == 1


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def assert_same_rows(one, other):
    one, other = np.asarray(one), np.asarray(other)
    np.testing.assert_allclose(one[np.lexsort(one.T)], other[np.lexsort(other.T)])


def test_matplotlib_is_needed_only_to_draw():
    code = (
        "import sys, daskgmm\n"
        "assert 'matplotlib' not in sys.modules\n"
        "sys.modules['matplotlib'] = None\n"
        "daskgmm.plot.clusters(daskgmm.GaussianMixture(), [[0, 1]])"
    )
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert errors.endswith("plot.clusters needs matplotlib: pip install matplotlib.\n")


def test_each_plot_draws_on_the_given_axes(model, search, classifier, detector, splitter):
    calls = [
        (plot.clusters, model, TABLE),
        (plot.density, model, TABLE),
        (plot.split, splitter, TABLE, "a"),
        (plot.boundary, classifier, TABLE),
        (plot.scores, detector, TABLE),
        (plot.selection, search),
        (plot.convergence, model),
    ]
    figure, grid = plt.subplots(len(calls))
    for ax, (function, *arguments) in zip(grid, calls, strict=True):
        assert function(*arguments, ax=ax) is ax
        assert ax.has_data()
    figure.canvas.draw()
    assert plt.get_fignums() == [figure.number]


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("named", [False, True])
def test_clusters_groups_rows_as_predict_does(lazy, named):
    X = TABLE[PAIR] if named else TABLE[PAIR].to_numpy()
    model = GaussianMixture(3, random_state=0).fit(X)
    ax = plot.clusters(model, (dd.from_pandas(X, 2) if named else chunked(X, 300)) if lazy else X)
    assert [ax.get_xlabel(), ax.get_ylabel()] == (PAIR if named else ["x0", "x1"])
    assert len(scatters(ax)) == 3
    for j, drawn in enumerate(scatters(ax)):
        assert_same_rows(drawn.get_offsets(), X[model.predict(X) == j])


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_doubtful_rows_are_faint(model):
    ends = model.means_[:2]
    line = pd.DataFrame(np.linspace(*ends, 400), columns=PAIR)
    ax = plot.clusters(model, line)
    alpha = np.concatenate([each.get_alpha() for each in scatters(ax)])
    certainty = model.predict_proba(points(ax)).max(axis=1)
    assert (np.diff(alpha[certainty.argsort()]) >= -1e-12).all()
    assert alpha.min() < 0.2 < 0.8 < alpha.max()


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize("kind", [GaussianMixture, BayesianGaussianMixture])
def test_ellipses_hold_their_share_of_a_chosen_pair(kind, covariance_type):
    X = TABLE @ np.array([[1, 0, 0.7], [0, 1, 0], [0, 0, 2]])
    model = kind(3, covariance_type=covariance_type, random_state=0).fit(X)
    ax, pair = plot.clusters(model, X, [2, 0]), [2, 0]
    assert len(ax.lines) == 6
    for i, ring in enumerate(ax.lines):
        offsets = ring.get_xydata() - model.means_[i // 2, pair]
        precision = np.linalg.inv(matrices(model)[i // 2][np.ix_(pair, pair)])
        squares = ((offsets @ precision) * offsets).sum(axis=1)
        np.testing.assert_allclose(chi2.cdf(squares, 2), [0.5, 0.95][i % 2])


def test_one_cluster_is_drawn_on_its_principal_components():
    ax = plot.clusters(GaussianMixture().fit(TABLE), TABLE)
    assert ax.get_xlabel().startswith("principal component 1")
    variances = np.linalg.eigvalsh(TABLE.corr())[:0:-1]
    np.testing.assert_allclose(np.cov(points(ax).T, bias=True), np.diag(variances), atol=1e-9)


def seven_segments(rotation):
    """They lie apart in two of ten columns. The others share a factor, which PCA would show."""
    rng, angles = np.random.default_rng(0), np.arange(1400) % 7 * 2 * np.pi / 7
    apart = 10 * np.column_stack([np.cos(angles), np.sin(angles)]) + rng.normal(size=(1400, 2))
    shared = 3 * rng.normal(size=(1400, 2)).repeat(4, axis=1) + rng.normal(size=(1400, 8))
    X = np.hstack([shared, apart]) @ rotation * 10.0 ** np.arange(10)
    means = [X[j::7].mean(axis=0) for j in range(7)]
    return X, GaussianMixture(7, covariance_type="tied", means_init=means).fit(X)


@pytest.mark.parametrize("rotated", [False, True])
def test_the_view_parts_the_clusters_in_any_unit(rotated):
    X, model = seven_segments(ortho_group.rvs(10, random_state=0) if rotated else np.eye(10))
    ax = plot.clusters(model, X)
    labels = np.repeat(range(7), [len(each.get_offsets()) for each in scatters(ax)])
    assert silhouette_score(points(ax) / points(ax).std(axis=0), labels) > 0.65
    assert ax.get_xlabel().startswith("mostly") if rotated else ax.get_xlabel() == "x8"
    for drawn, ring in zip(scatters(ax), ax.lines, strict=True):
        assert 0.35 < ring.get_path().contains_points(drawn.get_offsets()).mean() < 0.65


def test_neither_the_legend_nor_a_number_hides_anything():
    X, model = seven_segments(np.eye(10))
    ax = plot.clusters(model, X, [0, 4])  # in which all seven have the same mean
    ax.figure.canvas.draw()
    assert ax.get_legend().get_window_extent().x0 >= ax.bbox.x1
    badges = [text.get_bbox_patch().get_window_extent() for text in ax.texts]
    assert [badge.count_overlaps(badges) for badge in badges] == [1] * 7


@pytest.mark.parametrize("weighted", [False, True])
def test_a_cluster_has_one_size_in_both_pictures(model, weighted):
    X = dd.from_pandas(TABLE[:470].assign(w=1 + np.arange(470) // 100), 3)
    weights = "w" if weighted else None
    listed = legend(plot.clusters(model, X, max_points=50, sample_weight=weights))
    texts = [t.get_text() for t in plot.profile(model, X, sample_weight=weights).get_yticklabels()]
    assert len(listed) == 3
    for j, share in (entry.rstrip(")").split(" (") for entry in listed):
        assert f"Cluster {j}: {share} of rows" in texts


def test_a_clusterer_has_its_numbers_on_its_rings_and_its_cuts_in_its_tree():
    X, _ = make_circles(600, noise=0.04, factor=0.4, random_state=0)
    model = GMMClusterer(random_state=0).fit(X)
    ax = plot.clusters(model, X)
    for j, (drawn, number) in enumerate(zip(scatters(ax), ax.texts, strict=True)):
        assert_same_rows(drawn.get_offsets(), X[model.labels_ == j])
        assert (drawn.get_offsets() == number.xy).all(axis=1).any()
    assert plot.profile(model, X).get_yticklabels()[0].get_text() == "Cluster 0: 50% of rows"
    for k in 2, 5, 1:
        ax = plot.hierarchy(model.set_n_clusters(k))
        uprights = np.array([branch[:2, 1] for branch in ax.collections[0].get_segments()])
        for line, label in zip(ax.lines, legend(ax), strict=True):
            crossed = (uprights[:, 0] < line.get_ydata()[0]) & (
                line.get_ydata()[0] < uprights[:, 1]
            )
            assert crossed.sum() == int(label.split()[0])
            assert (line.get_linestyle() == "-") == (crossed.sum() == k)


def test_the_tree_of_one_gaussian_is_one_branch():
    model = GMMClusterer(random_state=0).fit(np.random.default_rng(0).normal(size=(300, 2)))
    ax = plot.hierarchy(model)
    assert len(ax.collections[0].get_segments()) == 1
    assert legend(ax)[0].startswith("1 cluster")


def test_a_constant_column_does_not_spoil_the_view(search):
    assert np.isfinite(points(plot.clusters(search, TABLE.assign(b=0.1)))).all()


def test_emptied_components_are_left_out():
    model = BayesianGaussianMixture(9, columns=PAIR, random_state=0).fit(TABLE)
    ax = plot.clusters(model, TABLE)
    assert [int(text.get_text()) for text in ax.texts] == list(np.unique(model.predict(TABLE)))
    assert len({line.get_color() for line in ax.lines}) == len(ax.texts) == 3
    assert len(legend(plot.density(model, TABLE, "a"))) == 2 + 3


def test_more_groups_than_colours_still_differ():
    X, labels = blobs(0, (30,) * 16, [[12 * (j % 4), 12 * (j // 4)] for j in range(16)])
    model = GaussianMixture(16, covariance_type="tied", random_state=0).fit(X)
    for ax in plot.clusters(model, X), plot.boundary(GMMClassifier().fit(X, labels), X):
        looks = {
            (to_hex(each.get_facecolor()[0]), each.get_paths()[0].vertices.tobytes())
            for each in scatters(ax)
        }
        assert len(looks) == 16


def test_rows_with_holes_are_imputed_or_left_out():
    X = with_holes(TABLE[PAIR].to_numpy(), 0.1)
    whole = X[~np.isnan(X).any(axis=1)]
    model = GaussianMixture(3, missing="marginalize", random_state=0).fit(X)
    ax = plot.clusters(model, X)
    assert_same_rows(points(ax), model.impute(X))
    hollow = [each for each in scatters(ax) if not len(each.get_facecolor())]
    assert sum(len(each.get_offsets()) for each in hollow) == len(X) - len(whole)
    assert legend(ax)[-1] == "imputed"
    assert_same_rows(points(plot.density(model, X)), whole)
    bars, edges, _ = plot.density(model, X, 0).patches[0].get_data()
    assert bars @ np.diff(edges) == pytest.approx(1)
    assert_same_rows(points(plot.clusters(model.set_params(missing="skip"), X)), whole)

    detector = GMMOutlierDetector(3, missing="marginalize", random_state=0).fit(X)
    assert_same_rows(points(plot.boundary(detector, X)), whole)
    assert sum(bars.get_data().values.sum() for bars in plot.scores(detector, X).patches) == len(X)


def test_large_data_is_one_bounded_repeatable_sample(model):
    lazy, reads = counted(pd.concat([TABLE] * 20, ignore_index=True))
    drawn = points(plot.clusters(model, lazy, max_points=300))
    assert sorted(reads) == [(part, PAIR) for part in range(6)]
    assert len(drawn) == 300
    np.testing.assert_array_equal(points(plot.clusters(model, lazy, max_points=300)), drawn)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_the_sample_is_fair_to_data_made_with_a_common_seed(model):
    first = np.random.default_rng(0).random(20_000) < 0.3
    ax = plot.clusters(model, model.means_[np.where(first, 0, 1)], max_points=1000)
    assert len(scatters(ax)[0].get_offsets()) == pytest.approx(300, abs=50)


def test_curves_are_the_marginal_density(search):
    ax, best = plot.density(search, TABLE, "c", bins=17), search.best_estimator_
    x = ax.lines[0].get_xdata()
    parts = best.weights_ * norm.pdf(x[:, None], best.means_[:, 2], matrices(best)[:, 2, 2] ** 0.5)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], [parts.sum(1), *parts.T])
    np.testing.assert_allclose(
        ax.patches[0].get_data().values, np.histogram(TABLE["c"], 17, density=True)[0]
    )
    assert ax.get_xlabel() == "c"


def test_histograms_follow_weights_and_grids_and_ignore_a_sentinel(model):
    values = np.r_[np.tile(np.arange(12.0), 100), 1e9]
    table = pd.DataFrame({"a": values, "b": 0.0, "count": 1 + (values == 3)})
    bars, edges, _ = plot.density(model, table, "a", sample_weight="count").patches[0].get_data()
    np.testing.assert_allclose(edges, np.arange(13) - 0.5)
    np.testing.assert_allclose(bars * 1301, np.where(np.arange(12) == 3, 200, 100))


@pytest.mark.parametrize("sds", [1.0, [[1], [1], [0.002]]])
def test_contours_hold_their_share_of_the_mixture(sds):
    X = blobs(sds=sds)[0] * [1e6, 1e-3]
    model = GaussianMixture(3, random_state=0).fit(X)
    ax, draws = plot.density(model, X), model.sample(4000)[0]
    shares = np.cumsum([inside(band, draws).mean() for band in regions(ax)[::-1]])
    assert legend(ax) == ["25%", "50%", "75%", "90%", "99%"]
    np.testing.assert_allclose(shares, [0.25, 0.5, 0.75, 0.9, 0.99], atol=0.04)


def test_split_shows_the_cuts_and_each_part_between_them(splitter):
    ax, cuts = plot.split(splitter, TABLE, "c"), splitter.cut_points_["c"]
    assert [line.get_xdata()[0] for line in ax.lines[-2:]] == list(cuts)
    assert [text.get_text() for text in ax.get_yticklabels()][:2] == ["before", "part 0\n33%"]
    bounds = np.r_[-np.inf, cuts, np.inf]
    assert len(ax.patches) == 4
    for j, part in enumerate(ax.patches[1:]):
        bars, edges, floor = part.get_data()
        assert (
            bounds[j]
            < edges[1:][bars > floor].min()
            <= edges[:-1][bars > floor].max()
            < bounds[j + 1]
        )


def test_split_draws_a_part_that_has_no_rows(splitter):
    ax = plot.split(splitter, TABLE[TABLE["a"] < 5], "a")
    assert [text.get_text()[7:] for text in ax.get_yticklabels()[1:]] == ["100%", "0%", "0%"]


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_regions_agree_with_predictions(classifier, detector):
    grid = np.random.default_rng(1).uniform(-2, [23, 13], (2000, 2))
    for model, verdicts in (classifier, [0, 1, 2]), (detector, [1, -1]):
        ax = plot.boundary(model, TABLE)
        for verdict, region, drawn in zip(verdicts, regions(ax), scatters(ax), strict=True):
            assert (inside(region, grid) == (model.predict(grid) == verdict)).mean() > 0.995
            assert_same_rows(drawn.get_offsets(), TABLE[PAIR][model.predict(TABLE) == verdict])


def test_boundary_marginalizes_the_features_that_are_not_drawn():
    model = GMMClassifier(missing="marginalize").fit(TABLE, LABELS)
    ax = plot.boundary(model, TABLE, columns=["c", "a"])
    grid = np.random.default_rng(1).uniform([-10, -2], [10, 23], (2000, 2))
    expected = model.predict(pd.DataFrame(grid, columns=["c", "a"]).assign(b=np.nan))
    drawn = np.argmax([inside(region, grid) for region in regions(ax)], axis=0)
    assert (drawn == expected).mean() > 0.995
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("c", "a")


def test_boundary_colours_by_true_labels_in_their_proportions(classifier):
    table = TABLE.assign(truth=np.where(np.arange(600) < 60, 7, 0))
    ax = plot.boundary(classifier, table, "truth", max_points=200)
    assert legend(ax) == ["0", "1", "2", "7"]
    common, unseen = (len(each.get_offsets()) for each in scatters(ax))
    assert common + unseen == 200
    assert unseen == pytest.approx(20, abs=10)


@pytest.mark.parametrize("method", ["quantile", "stddev", "component"])
def test_scores_are_parted_at_the_threshold(method):
    X = blobs(sizes=(500, 40), centres=[[0, 0], [8, 8]])[0]
    detector = GMMOutlierDetector(2, method=method, random_state=0).fit(X)
    X = np.vstack([X, [[1e4, -1e4]]])
    ax, flagged = plot.scores(detector, X), (detector.predict(X) == -1).sum()
    (normal, edges, _), (outliers, _, _) = (bars.get_data() for bars in ax.patches)
    assert ax.lines[0].get_xdata()[0] == detector.offset_
    assert outliers[edges[1:] <= detector.offset_ + 1e-9].sum() == flagged
    assert normal[edges[:-1] >= detector.offset_ - 1e-9].sum() == len(X) - flagged
    assert np.count_nonzero(normal) > 2  # the far row has not squeezed the others into one bin


def test_selection_has_a_line_for_each_type_and_rings_the_best(search):
    ax = plot.selection(search, "aic")
    *lines, ring = ax.lines
    for line, name in zip(lines, ["full", "diag"], strict=True):
        own = search.results_[search.results_["covariance_type"] == name]
        expected = own.sort_values("n_components")[["n_components", "aic"]]
        np.testing.assert_array_equal(line.get_xydata(), expected)
    assert legend(ax)[:2] == ["full", "diag"]
    assert ring.get_xydata()[0] == pytest.approx([3, search.aic(TABLE)])
    assert len(points(ax)) == (search.results_["note"] != "").sum()
    assert plot.selection(search).get_ylabel().startswith("BIC")


def test_selection_tells_14_models_apart_and_cuts_off_the_hopeless():
    X = TABLE[PAIR].to_numpy() * [1, 1e4]  # on which round clusters are hopeless
    search = GaussianMixtureSearch(range(1, 5), covariance_type="all", random_state=0).fit(X)
    ax = plot.selection(search)
    *lines, ring = ax.lines
    assert len({line.get_color() for line in lines}) == len(lines) == 14
    assert legend(ax)[:3] == ["EII (off the top)", "VII (off the top)", "EEI"]
    (low, high), winner = ax.get_ylim(), min((line.get_ydata() for line in lines), key=min)
    assert low < ring.get_ydata()[0] == winner.min() < winner.max() < high
    assert np.ptp(winner) > (high - low) / 2


def test_selection_has_a_line_for_each_number_of_factors_and_noise():
    options = {"covariance_type": ["diag", "factor"], "n_factors": [1, 2], "noise": [False, True]}
    search = GaussianMixtureSearch([3], columns=PAIR, random_state=0, **options).fit(TABLE)
    ax = plot.selection(search)
    assert sorted(line.get_ydata()[0] for line in ax.lines[:-1]) == sorted(search.results_["bic"])
    assert legend(ax)[:5] == ["diag", "factor, q = 1", "factor, q = 2", "no noise", "noise"]


def test_nine_clusters_have_nine_colours():
    X, _ = blobs(0, (30,) * 9, [[12 * (j % 3), 12 * (j // 3)] for j in range(9)])
    ax = plot.clusters(GaussianMixture(9, covariance_type="EII", random_state=0).fit(X), X)
    assert len({to_hex(each.get_facecolor()[0]) for each in scatters(ax)}) == 9


def test_noise_is_grey_and_part_of_the_density():
    X = np.vstack([TABLE[PAIR], np.random.default_rng(0).uniform(-20, 30, (200, 2))])
    model = GaussianMixture(3, noise=True, random_state=0).fit(X)
    ax = plot.clusters(model, X)
    noise = scatters(ax)[0]
    assert_same_rows(noise.get_offsets(), X[model.predict(X) == -1])
    assert np.ptp(noise.get_facecolor()[0, :3]) == 0
    assert legend(ax)[-1] == f"noise ({(model.predict(X) == -1).mean():.0%})"
    x, total = plot.density(model, X, 0).lines[0].get_data()
    assert np.trapezoid(total, x) == pytest.approx(1, abs=0.01)
    assert_same_rows(points(plot.density(model, X)), X)


def test_convergence_has_a_line_for_each_mixture(model, search, classifier, detector, splitter):
    bayesian = BayesianGaussianMixture(2, random_state=0).fit(TABLE)
    for estimator, fits in [
        (model, [model]),
        (search, [search.best_estimator_]),
        (classifier, classifier.gmms_.values()),
        (detector, detector.gmms_),
        (splitter, splitter.gmms_.values()),
        (bayesian, [bayesian]),
    ]:
        ax = plot.convergence(estimator)
        assert [list(line.get_ydata()) for line in ax.lines] == [fit.lower_bounds_ for fit in fits]
        assert (ax.get_ylabel() == "lower bound") == (estimator is bayesian)


def test_users_text_is_drawn_as_typed():
    names, classes = ["$a_b$", "cost $ / item $"], ["$\\nonsense$", "_hidden", "a_b"]
    table = TABLE[PAIR].set_axis(names, axis=1)
    classifier = GMMClassifier().fit(table, np.array(classes)[LABELS])
    ax = plot.boundary(classifier, table)
    ax.figure.canvas.draw()  # as mathematics, the first class would raise
    texts = [ax.xaxis.label, ax.yaxis.label, *ax.get_legend().get_texts()]
    assert [text.get_text() for text in texts] == names + classes
    assert not any(text.get_parse_math() for text in texts)
    assert legend(plot.convergence(classifier)) == classes


def test_bad_calls_say_what_to_do_and_leave_no_figure(model, search, detector, splitter):
    single = GaussianMixture(columns="a").fit(TABLE)
    for error, message, function, arguments, options in [
        (NotFittedError, "not fitted", plot.clusters, (GaussianMixture(), TABLE), {}),
        (TypeError, "GMMOutlierDetector, not .*Mixture", plot.scores, (model, TABLE), {}),
        (ValueError, "use plot.density", plot.clusters, (single, TABLE), {}),
        (ValueError, r"no feature 'c'.*\['a', 'b'\]", plot.density, (model, TABLE, "c"), {}),
        (ValueError, "2 different", plot.clusters, (model, TABLE, ["a", "a"]), {}),
        (ValueError, "max_points", plot.clusters, (model, TABLE), {"max_points": 0}),
        (ValueError, "leave out `bins`", plot.density, (model, TABLE), {"bins": 9}),
        (ValueError, "missing the column", plot.clusters, (model, TABLE[["a"]]), {}),
        (ValueError, "no rows", plot.clusters, (model, TABLE[:0]), {}),
        (ValueError, "several columns", plot.split, (splitter, TABLE), {}),
        (ValueError, "no classes", plot.boundary, (detector, TABLE, PAIR), {}),
        (ValueError, "criterion must", plot.selection, (search, "mdl"), {}),
    ]:
        with pytest.raises(error, match=message):
            function(*arguments, **options)
    assert not plt.get_fignums()
