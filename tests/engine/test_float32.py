"""Float32 rows are cached as they are, and give what the same numbers give in float64."""

import sys

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

import daskgmm
from daskgmm._engine.input.blocks import Decoder
from daskgmm._engine.input.schema import Schema
from tests.helpers import with_holes

RNG = np.random.default_rng(0)
LABELS = RNG.integers(3, size=1500)
MEANS = 1000 + np.array([[0, 0, 0, 0, 0], [9, 3, 0, 20, 5], [-4, 8, 9, 20, 0]])
X = (MEANS[LABELS] + RNG.normal(size=(1500, 5))).astype(np.float32)


@pytest.mark.parametrize("table", [X, pd.DataFrame(X)], ids=["array", "frame"])
def test_a_block_takes_four_bytes_a_value(table):
    block = Decoder(Schema.of(table, None), "raise")(table)
    assert X.nbytes < sys.getsizeof(block) < 1.1 * X.nbytes


@pytest.mark.parametrize(
    "model",
    [
        daskgmm.GaussianMixture(3),
        daskgmm.GaussianMixture(3, covariance_type="factor", missing="marginalize"),
        daskgmm.GaussianMixture(3, covariance_type="diag", noise=True, missing="marginalize"),
        daskgmm.GMMClassifier(missing="skip"),
        daskgmm.GMMOutlierDetector(3),
        daskgmm.GMMFeatureSplitter(2, columns=[3]),
    ],
    ids=["full", "factor", "noise", "classifier", "detector", "splitter"],
)
def test_fits_are_those_of_float64(model):
    rows = X if model.missing == "raise" else with_holes(X, 0.03).astype(np.float32)
    labels = da.from_array(LABELS, 500) if isinstance(model, daskgmm.GMMClassifier) else None
    single, double = (
        clone(model).set_params(random_state=0).fit(da.from_array(each, (500, -1)), labels)
        for each in (rows, rows.astype(float))
    )
    assert_array_equal(single.transform(X), double.transform(X.astype(float)))


def test_infinity_is_named():
    table = pd.DataFrame(X, columns=list("abcde"), copy=True)
    table.loc[7, "c"] = np.inf
    with pytest.raises(ValueError, match="'c' holds infinity"):
        daskgmm.GaussianMixture().fit(dd.from_pandas(table, 2))
