"""Walks the manual's table of what works with what."""

import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import adjusted_rand_score

import daskgmm
from tests.helpers import counted
from tests.tables import blobs, punched

PAGE = (Path(__file__).parents[2] / "docs" / "index.md").read_text("utf-8")
HEADER, _, *ROWS = (
    [cell.strip(" `") for cell in line.split("|")[1:-1]]
    for line in PAGE.split("## What works with what")[1].splitlines()
    if line.startswith("|")
)
ROWS = [[feature, *cells] for features, *cells in ROWS for feature in features.split("`, `")]
TABLE, LABELS = blobs(300)
TABLE = TABLE.assign(a=TABLE.a + 10, b=TABLE.b + 10, kind=LABELS % 2)
ESTIMATORS = {
    "Mixture": lambda: daskgmm.GaussianMixture(3),
    "Bayesian": lambda: daskgmm.BayesianGaussianMixture(3),
    "Search": lambda: daskgmm.GaussianMixtureSearch(3, covariance_type="full"),
    "Clusterer": lambda: daskgmm.GMMClusterer(3),
    "Classifier": daskgmm.GMMClassifier,
    "Detector": lambda: daskgmm.GMMOutlierDetector(3),
    "Splitter": lambda: daskgmm.GMMFeatureSplitter(1),
}
PARAMETERS = {
    "scikit-learn's covariance types": {"covariance_type": "tied"},
    "mclust's ten other models": {"covariance_type": "VEV"},
    '"factor"': {"covariance_type": "factor"},
    "noise": {"noise": True},
    "categorical_features": {"categorical_features": ["kind"]},
    "log_features": {"log_features": ["a"]},
    "missing": {"missing": "marginalize"},
    "warm_start": {"warm_start": True},
    "precisions_init": {"precisions_init": [np.eye(3)] * 3},
}
ARGUMENTS = {"predict_column": (TABLE, "a"), "sample": (), "save": ("model",), "to_sklearn": ()}


def use(model, features, through_template=False):
    """Set those features that are parameters, fit, and call those that are methods."""
    options = {name: value for f in features for name, value in PARAMETERS.get(f, {}).items()}
    if through_template:
        options = {"mixture": daskgmm.GaussianMixture(**options)}
    table, reads = counted(punched(TABLE, 0.05 * ("missing" in features)), 1)
    weights = np.full(len(TABLE), 2.0) if "sample_weight" in features else None
    try:
        model.set_params(random_state=0, **options).fit(table, LABELS, weights)
    except ValueError:
        assert not reads
        raise
    result = model.transform(TABLE)
    assert result.index.equals(TABLE.index) and result.notna().all(axis=None)
    if hasattr(model, "predict_proba") and not hasattr(model, "offset_"):
        assert_allclose(np.sum(np.asarray(model.predict_proba(TABLE)), axis=1), 1)
        assert adjusted_rand_score(LABELS, model.predict(TABLE)) > 0.8
    for method in set(features) - {*PARAMETERS, "sample_weight"}:
        getattr(model, method)(*ARGUMENTS.get(method, (TABLE,)))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_each_cell(row, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    feature, *cells, excluded = row
    named = "|".join([feature, *PARAMETERS.get(feature, ())])
    for name, cell in zip(HEADER[1:-1], cells, strict=True):
        refused = pytest.raises((ValueError, AttributeError), match=named)
        with refused if cell == "no" else nullcontext():
            use(ESTIMATORS[name](), [feature], cell == "template")
    for other in re.findall(r"\w+", excluded):
        with pytest.raises(ValueError, match=other):
            use(ESTIMATORS["Mixture"](), [feature, other])
