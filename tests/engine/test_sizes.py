"""A model that would not fit in memory is refused, and so is a file that lacks a part of it."""

import json
import zipfile

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import daskgmm
from daskgmm import GaussianMixture, GMMFeatureSplitter
from tests.engine.test_cluster import IN_PROCESS

RNG = np.random.default_rng(5)


def test_the_levels_of_categories_count():
    codes = np.tile(np.arange(2000)[:, None] % 1000, 200)
    with pytest.raises(ValueError, match=r"too large for memory.*levels"):
        GaussianMixture(1500, categorical_features=range(200)).fit(codes)


def test_a_model_too_large_for_the_workers():
    X = da.from_array(RNG.normal(size=(40, 1000)), (20, -1))
    options = {"n_workers": 1, "threads_per_worker": 64, "memory_limit": "8GB"}
    refusal = pytest.raises(ValueError, match="each thread of a worker needs")
    with LocalCluster(**options, **IN_PROCESS) as cluster, Client(cluster), refusal:
        GaussianMixture(3).fit(X)


def test_a_wide_factor_model_is_not_expanded_for_scikit_learn():
    model = GaussianMixture(covariance_type="factor", n_factors=1)
    model.weights_, model.means_ = np.ones(1), np.zeros((1, 20_000))
    model.loadings_, model.uniquenesses_ = np.ones((1, 20_000, 1)), np.ones((1, 20_000))
    with pytest.raises(ValueError, match="too large for memory as a scikit-learn mixture"):
        model.to_sklearn()


def test_a_drawn_float16_is_finite():
    table = pd.DataFrame({"x": RNG.uniform(-65_000, 65_000, 500).astype("f2")})
    rows, _ = GaussianMixture(random_state=5).fit(table).sample(2000, as_frame=True)
    assert rows.x.dtype == np.float16
    assert np.isfinite(rows.x).all()


@pytest.mark.parametrize(
    ("model", "fields", "is_older"),
    [
        (GaussianMixture(noise=True), ["noise_weight_"], False),
        (GaussianMixture(noise=True), ["noise_weight_", "noise_box_"], True),
        (GMMFeatureSplitter(2, log_features=[0]), ["levels"], False),
    ],
)
def test_a_file_that_lacks_a_needed_field(tmp_path, model, fields, is_older):
    model.fit(np.random.default_rng(5).lognormal([[0], [6]] * 150)).save(tmp_path / "whole")
    with zipfile.ZipFile(tmp_path / "whole") as whole:
        members = {name: whole.read(name) for name in whole.namelist()}
    header = json.loads(members["model.json"])
    for field in fields:
        del header["model"]["estimator"]["fields"][field]
    if is_older:
        del header["model"]["estimator"]["needs"]
    with zipfile.ZipFile(tmp_path / "damaged", "w") as damaged:
        for name, content in (members | {"model.json": json.dumps(header)}).items():
            damaged.writestr(name, content)
    with pytest.raises(ValueError, match=f"({'|'.join(fields)}) is missing"):
        daskgmm.load(tmp_path / "damaged")
