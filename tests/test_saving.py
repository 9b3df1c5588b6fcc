"""Saved models, conversion to and from scikit-learn, and summaries."""

import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn.mixture
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import daskgmm
from daskgmm import BayesianGaussianMixture, GaussianMixture, GMMClassifier
from tests.helpers import TYPES, assert_same_fit, frame

TABLE, LABELS = frame(sizes=(150, 150, 30))
WORDS = np.array(["owl", "cat", "ant"])[LABELS]
FIXTURES = Path(__file__).parent / "saved"
MODELS = [
    GaussianMixture(3, random_state=np.random.RandomState(0), means_init=TABLE[:3].to_numpy()),
    BayesianGaussianMixture(4, covariance_type="spherical", prefix="b_"),
    daskgmm.GaussianMixtureSearch(range(2, 5), covariance_type=["tied"]),
    GMMClassifier({"owl": 1}, mixture=BayesianGaussianMixture()),
    daskgmm.GMMOutlierDetector(method="stddev", columns=pd.Index(["b", "a"])),
    daskgmm.GMMFeatureSplitter({"a": 3}, output="hard"),
]


def reloaded(model):
    model.save("memory://models/model.gmm")
    return daskgmm.load("memory://models/model.gmm")


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_round_trip(model, tmp_path):
    model.fit(TABLE, WORDS).save(tmp_path / "model.gmm")
    for twin in daskgmm.load(tmp_path / "model.gmm"), pickle.loads(pickle.dumps(model)):
        assert vars(twin).keys() == vars(model).keys()
        assert_frame_equal(twin.transform(TABLE), model.transform(TABLE), check_exact=True)
        assert_frame_equal(twin.summary(), model.summary(), check_exact=True)
    content = (tmp_path / "model.gmm").read_bytes()
    assert not any(value.tobytes() in content for value in TABLE.to_numpy()[3:].ravel())


@pytest.mark.parametrize(
    "name", [*(name for name in daskgmm.__all__ if name[0].isupper()), "GMMOutlierDetector-2"]
)
def test_files_of_every_format_still_open(name):
    """Never write these files again: every release must open them as they are."""
    model, expected = daskgmm.load(FIXTURES / f"{name}.gmm"), pd.read_csv(FIXTURES / f"{name}.csv")
    assert type(model) is getattr(daskgmm, name.split("-")[0])
    found = model.transform(expected[["a", "b"]], append=True)
    assert_frame_equal(found, expected, rtol=1e-9, check_dtype=False)  # CSV keeps no types
    assert len(model.summary()) >= 2


def test_a_detector_of_format_1_is_saved_again():
    model = daskgmm.load(FIXTURES / "GMMOutlierDetector.gmm")
    assert_frame_equal(reloaded(model).transform(TABLE), model.transform(TABLE), check_exact=True)


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(LABELS == 0),
        pd.Series(LABELS, dtype="uint8"),
        pd.Series(LABELS, dtype="Int64"),
        *(pd.Series(WORDS, dtype=dtype) for dtype in (object, "string", "string[python]")),
        pd.Series(WORDS).convert_dtypes(dtype_backend="pyarrow"),
        pd.Series(WORDS, dtype=pd.CategoricalDtype(["owl", "cat", "ant"], ordered=True)),
        pd.Series(pd.PeriodIndex.from_ordinals(LABELS, freq="M")),
        pd.Series(pd.cut(LABELS, 3)),
        pd.Series(pd.to_datetime(LABELS, unit="D", utc=True)),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_names_and_labels_keep_their_types(labels):
    table = TABLE.set_axis([7, ("</b>", "7")], axis=1)
    model = GMMClassifier().fit(table, labels)
    assert reloaded(model).classes_.dtype == model.classes_.dtype
    assert reloaded(model).transform(table).prediction.equals(labels)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_loaded_model_continues(method):
    model = GaussianMixture(3, warm_start=True, random_state=0).fit(TABLE.round())
    twin = reloaded(model)
    assert_same_fit(getattr(twin, method)(TABLE), getattr(model, method)(TABLE), 0)


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    model, path = GaussianMixture().fit(TABLE), tmp_path / "model.gmm"
    model.save(path)
    path.chmod(0o600)
    model.save(path)
    before = path.read_bytes()

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        GaussianMixture(2).fit(TABLE).save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])
    assert path.stat().st_mode & 0o777 == 0o600


def edited(change):
    content = io.BytesIO()
    with (
        zipfile.ZipFile(FIXTURES / "GaussianMixture.gmm") as old,
        zipfile.ZipFile(content, "w") as new,
    ):
        header = json.loads(old.read("model.json"))
        change(header, header["model"]["estimator"])
        for name in old.namelist():
            new.writestr(name, json.dumps(header) if name == "model.json" else old.read(name))
    return content.getvalue()


def reshaped(shape):
    return edited(lambda _, model: model["state"]["means_"]["array"].update(shape=shape))


BAD_FILES = {
    "truncated": lambda: (FIXTURES / "GaussianMixture.gmm").read_bytes()[:-40],
    "another kind of file": lambda: pickle.dumps(GaussianMixture()),
    "newer.*Upgrade": lambda: edited(lambda header, _: header.update(version=3)),
    "does not fit its header": lambda: reshaped([10**9, 10**9]),
    "means_ should have the shape": lambda: reshaped([2, 3]),
    "Popen": lambda: edited(lambda _, model: model.update({"class": "subprocess.Popen"})),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files(message, tmp_path):
    (tmp_path / "bad").write_bytes(BAD_FILES[message]())
    with pytest.raises(ValueError, match=message):
        daskgmm.load(tmp_path / "bad")


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize("kind", [GaussianMixture, BayesianGaussianMixture])
def test_conversion(kind, covariance_type):
    options = {"n_components": 3, "covariance_type": covariance_type, "random_state": 0}
    ours = kind(**options).fit(TABLE)
    theirs = getattr(sklearn.mixture, kind.__name__)(**options).fit(TABLE)
    assert b"daskgmm" not in pickle.dumps(ours.to_sklearn())
    for one, other in (ours, ours.to_sklearn()), (theirs, reloaded(kind.from_sklearn(theirs))):
        assert_allclose(one.predict_proba(TABLE), other.predict_proba(TABLE), atol=1e-12)
        assert_allclose(one.score_samples(TABLE), other.score_samples(TABLE), rtol=1e-12)


def test_summary():
    summary = GaussianMixture(3, random_state=0).fit(TABLE).summary()
    assert list(summary) == ["weight", "rows", "a_mean", "a_sd", "b_mean", "b_sd"]
    groups = TABLE.groupby(LABELS).a
    expected = np.c_[groups.size(), groups.mean(), groups.std(ddof=0)][[0, 2, 1]]
    assert_allclose(summary[["rows", "a_mean", "a_sd"]], expected, rtol=1e-6)
