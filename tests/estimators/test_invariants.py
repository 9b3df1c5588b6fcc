"""What holds for every combination of options."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import daskgmm
from benchmarks.data import blobs

TYPES = "full", "tied", "diag", "VEI", "EVV", "factor"  # the spherical ones need a common unit


@st.composite
def fits(draw):
    """A way to make a model, and a table for it."""
    seed = draw(st.integers(0, 10**6))
    rng = np.random.default_rng(seed)
    X, labels = blobs(seed, (70, 50, 60), 7 * np.eye(3))
    table, options = pd.DataFrame(X, columns=["a", "b", "c"]), {"random_state": seed}
    if draw(st.booleans()):
        table["plan"] = np.array(["x", "y", "z"])[np.where(rng.random(180) < 0.8, labels, 0)]
    if draw(st.booleans()):
        table["spend"] = rng.lognormal(labels) * (rng.random(180) < 0.8)
        options["log_features"] = ["spend"]
    if draw(st.booleans()):
        table["flag"] = rng.random(180) < 0.3
    if draw(st.booleans()):
        table.loc[rng.random(180) < 0.1, "b"] = np.nan
        options["missing"] = "marginalize"
    kind = draw(st.sampled_from(["mixture", "mixture", "bayes", "search"]))
    options["covariance_type"] = draw(st.sampled_from(TYPES[:3] if kind == "bayes" else TYPES))
    if kind == "bayes":
        return lambda: daskgmm.BayesianGaussianMixture(4, **options), table, rng
    options["noise"] = draw(st.booleans())
    if kind == "search":
        return lambda: daskgmm.GaussianMixtureSearch((2, 3), **options), table, rng
    return lambda: daskgmm.GaussianMixture(3, **options), table, rng


def fitted(make, table, weights=None):
    with warnings.catch_warnings(action="ignore"):
        return make().fit(table, sample_weight=weights)


@settings(max_examples=16)
@given(fits())
def test_probabilities_sum_to_one_and_a_saved_model_gives_the_same_bits(fit):
    make, table, _ = fit
    model = fitted(make, table)
    proba = np.asarray(model.predict_proba(table))
    assert proba.min() >= 0
    assert_allclose(proba.sum(axis=1), 1, rtol=1e-12)
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder) / "model")
        loaded = daskgmm.load(Path(folder) / "model")
    pd.testing.assert_frame_equal(loaded.transform(table), model.transform(table), check_exact=True)


@settings(max_examples=12)
@given(fits())
def test_a_weight_of_two_is_the_row_twice(fit):
    make, table, rng = fit
    weights = rng.integers(1, 3, len(table))
    weighted, repeated = (
        fitted(make, table, weights),
        fitted(make, table.loc[table.index.repeat(weights)]),
    )
    assert_allclose(weighted.score_samples(table), repeated.score_samples(table), rtol=1e-6)


@settings(max_examples=12)
@given(fits())
def test_units_change_no_label(fit):
    make, table, _ = fit
    other = table.assign(a=table.a * 1024 + 4096, c=table.c / 2**20)
    if "spend" in table:
        other["spend"] *= 128
    assert_array_equal(fitted(make, table).predict(table), fitted(make, other).predict(other))


@settings(max_examples=10)
@given(fits())
def test_a_few_rows_and_many_rows_get_the_same_answers(fit):
    """The first run in NumPy, and the second in the compiled kernel."""
    make, table, _ = fit
    model, many = fitted(make, table), pd.concat([table] * 200, ignore_index=True)
    pd.testing.assert_frame_equal(
        model.transform(many)[:180], model.transform(table), rtol=1e-9, atol=1e-9
    )
