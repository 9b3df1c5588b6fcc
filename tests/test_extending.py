"""A covariance type is one class."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import daskgmm
from daskgmm._families.covariance import COVARIANCE_MODELS, Diagonal, register
from tests.helpers import chunked, frame, with_holes

TABLE, LABELS = frame(centres=[[0, 0], [20, 5], [40, 60]], sds=[[1, 3]] * 3)
ROWS = TABLE.to_numpy()


@pytest.fixture(autouse=True)
def equal_variances():
    @register
    class EqualDiagonal(Diagonal):
        name = "equal"

        def n_parameters(self, k, d):
            return d

        def estimate(self, scatter, weight):
            return np.tile(scatter.sum(axis=0) / weight.sum(), (len(weight), 1))

    yield
    del COVARIANCE_MODELS["equal"]


def test_it_fits_the_pooled_variance():
    model = daskgmm.GaussianMixture(3, covariance_type="equal", random_state=0).fit(chunked(ROWS))
    pooled = ((TABLE - TABLE.groupby(LABELS).transform("mean")) ** 2).mean()
    assert_allclose(model.covariances_, [pooled] * 3, rtol=1e-6)


def test_a_search_counts_its_parameters():
    types = "full", "diag", "equal"
    search = daskgmm.GaussianMixtureSearch(range(1, 5), covariance_type=types, random_state=0)
    assert search.fit(ROWS).best_params_ == {"n_components": 3, "covariance_type": "equal"}


def test_a_transform_takes_it_with_holes_and_saves_it(tmp_path):
    X = with_holes(ROWS, 0.05)
    model = daskgmm.GMMClassifier(covariance_type="equal", missing="marginalize").fit(X, LABELS)
    model.save(tmp_path / "model")
    assert daskgmm.load(tmp_path / "model").score(ROWS, LABELS) == 1
