"""A detector for each group."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from daskgmm import GaussianMixtureSearch, GMMOutlierDetector, PerGroup
from daskgmm._groups import thresholds
from tests.groups.data import MIXED, mixed, sensors


@pytest.mark.parametrize(("pooling", "sizes"), [("auto", [1, 6, 1500]), (0, [20, 60, 1500])])
def test_false_alarms_hold_on_new_rows_in_groups_of_any_size(pooling, sizes):
    sizes = np.repeat(sizes, 3000 // np.array(sizes))
    fitted = sensors(sizes, apart=4)
    new = sensors(np.maximum(sizes * 5, 20), apart=4, rows_seed=1)
    detector = GMMOutlierDetector(2, contamination=0.03, random_state=0)
    flagged = PerGroup(detector, "key", pooling=pooling).fit(fitted).predict(new) < 0
    assert_allclose(pd.Series(flagged).groupby(sizes[new["key"]]).mean(), 0.03, rtol=0.3)


def test_false_alarms_hold_where_the_folds_take_only_some_rows(monkeypatch):
    monkeypatch.setattr(thresholds, "_AMPLE_ROWS", 0)
    fitted, new = (sensors([n] * 2, 5, 4, rows_seed) for rows_seed, n in enumerate((8000, 20_000)))
    detector = GMMOutlierDetector(2, contamination=0.03, random_state=3)
    flagged = PerGroup(detector, "key", pooling=8).fit(fitted).predict(new) < 0
    assert_allclose(pd.Series(flagged).groupby(new["key"]).mean(), 0.03, rtol=0.2)


def test_a_row_is_odd_for_its_own_group():
    table = sensors([30] * 30, apart=30)
    model = PerGroup(GMMOutlierDetector(random_state=0), "key").fit(table)
    new = sensors([5] * 30, apart=30, rows_seed=1)
    wrong = new.assign(a=new["a"] + 25)
    assert (model.predict(wrong) == -1).all() and (model.global_.predict(wrong) == 1).mean() > 0.7
    expected = model.explain(wrong)["a_expected"]
    centres = table.groupby("key")["a"].mean()[new["key"]].to_numpy()
    assert np.median(abs(expected - centres)) < 8 < np.median(abs(wrong["a"] - centres))


@pytest.mark.parametrize("pooling", [0, "auto"])
def test_a_small_group_does_not_stretch_to_hold_its_fitted_outlier(pooling):
    table = sensors([40] * 30, apart=10)
    odd = table.drop_duplicates("key").index[:8]
    table.loc[odd, "b"] += 40
    detector = GMMOutlierDetector(2, contamination=0.02, random_state=0)
    assert (PerGroup(detector, "key", pooling=pooling).fit_predict(table)[odd] == -1).all()


@pytest.mark.parametrize(
    ("parameters", "pooling"),
    [
        ({"n_components": 2, "novelty": True}, 8),
        ({"n_components": 3, "max_group_weight": 0.3}, 8),
        ({"n_components": 2, "method": "stddev"}, 0),
        ({"n_components": 3, "method": "component", "max_group_weight": 0.3}, 8),
        ({"mixture": GaussianMixtureSearch([1, 2, 12], covariance_type="diag")}, 0),
    ],
)
def test_each_groups_own_detector_gives_the_same_answers(parameters, pooling):
    table = mixed([80, 90, 100])
    model = PerGroup(GMMOutlierDetector(**parameters, **MIXED), "key", pooling=pooling).fit(table)
    table.loc[:9, "key"], table.loc[20, "paid"], table.loc[21, "kind"] = 99, -1.0, "new"
    table.loc[22, ["a", "b", "paid", "kind"]] = np.nan
    for key, rows in table.groupby("key"):
        own = model.model_for(key)
        for method in "score_samples", "decision_function", "predict":
            assert_allclose(getattr(model, method)(rows), getattr(own, method)(rows), atol=1e-8)
        for method in "transform", "explain":
            pd.testing.assert_frame_equal(getattr(model, method)(rows), getattr(own, method)(rows))
    offsets = model.summary().groupby("key")["offset"].first()
    assert offsets.tolist() == [model.model_for(key).offset_ for key in range(3)]
    assert not hasattr(model, "predict_proba") and not hasattr(model, "score")
