"""Saved models, conversion to and from scikit-learn, and summaries."""

import io
import json
import os
import pickle
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import sklearn.mixture
from dateutil import tz
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import daskgmm
from daskgmm import BayesianGaussianMixture, GaussianMixture, GMMClassifier
from daskgmm._storage.format import LAYOUTS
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


@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURES.glob("*.gmm")))
def test_files_of_every_format_still_open(name):
    """Never write these files again: every release must open them as they are."""
    model, expected = daskgmm.load(FIXTURES / f"{name}.gmm"), pd.read_csv(FIXTURES / f"{name}.csv")
    assert type(model) is getattr(daskgmm, name.split("-")[0])
    table = expected.filter(["a", "b", "kind"])
    found = model.transform(table, append=True)
    assert_frame_equal(found, expected, rtol=1e-9, check_dtype=False)  # CSV keeps no types
    assert len(model.summary()) >= 2
    if type(model) is GaussianMixture:
        seen = model.weight_seen_
        rows, _ = model.sample(100, as_frame=True)
        assert_allclose(model.partial_fit(rows).weight_seen_, seen + 100)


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
        pd.Series(pd.to_datetime(LABELS, unit="D").tz_localize("Europe/Paris")),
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
    daskgmm.load(FIXTURES / "GaussianMixture.gmm").save("memory://sound.gmm")
    with (
        fsspec.open("memory://sound.gmm") as sound,
        zipfile.ZipFile(sound) as old,
        zipfile.ZipFile(content, "w") as new,
    ):
        header = json.loads(old.read("model.json"))
        change(header, header["model"]["estimator"])
        for name in old.namelist():
            new.writestr(name, json.dumps(header) if name == "model.json" else old.read(name))
    return content.getvalue()


def reshaped(shape):
    return edited(lambda _, model: model["fields"]["means_"]["array"].update(shape=shape))


BAD_FILES = {
    "truncated": lambda: (FIXTURES / "GaussianMixture.gmm").read_bytes()[:-40],
    "another kind of file": lambda: pickle.dumps(GaussianMixture()),
    "newer.*Upgrade": lambda: edited(lambda header, _: header.update(version=4)),
    "does not fit its header": lambda: reshaped([10**9, 10**9]),
    "means_ should have the shape": lambda: reshaped([2, 3]),
    "shape of array": lambda: reshaped(["a", 10**10]),
    "'colour_'.*Upgrade": lambda: edited(lambda _, model: model["fields"].update(colour_=1)),
    "means_ is missing": lambda: edited(lambda _, model: model["fields"].pop("means_")),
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


@pytest.mark.parametrize("zone", [tz.gettz("Europe/Paris"), tz.tzoffset("X", 5400), tz.tzutc()])
def test_labels_in_a_dateutil_time_zone(zone):
    labels = pd.Series(pd.to_datetime(100 * LABELS, unit="D").tz_localize(zone))
    assert (
        reloaded(GMMClassifier().fit(TABLE, labels)).transform(TABLE).prediction == labels
    ).all()


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64, np.random.Philox])
def test_any_random_state(bits):
    model = GaussianMixture(random_state=np.random.RandomState(bits(1))).fit(TABLE)
    assert (reloaded(model).sample(5)[0] == model.sample(5)[0]).all()


def test_routing_and_output_settings():
    with sklearn.config_context(enable_metadata_routing=True):
        template = GaussianMixture().set_fit_request(sample_weight=True)
        model = GMMClassifier(mixture=template).set_score_request(sample_weight="w")
    twin = reloaded(model.set_output(transform="pandas").fit(TABLE.to_numpy(), LABELS))
    assert twin.get_metadata_routing().score.requests["sample_weight"] == "w"
    assert twin.mixture.get_metadata_routing().fit.requests["sample_weight"] is True
    assert isinstance(twin.transform(TABLE.to_numpy()), pd.DataFrame)


def test_a_subclass_is_saved_only_if_nothing_is_lost(tmp_path):
    class Named(GaussianMixture):
        """It adds nothing."""

    class WithParameter(GaussianMixture):
        def __init__(self, n_components=1, colour="red"):
            super().__init__(n_components)
            self.colour = colour

    class Overriding(GaussianMixture):
        def predict(self, X):
            return -super().predict(X)

    assert type(reloaded(Named().fit(TABLE))) is GaussianMixture
    for kind, lost in (WithParameter, "colour"), (Overriding, "predict"):
        with pytest.raises(TypeError, match=f"{lost}.*Pickle"):
            kind().fit(TABLE).save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_format_declares_every_parameter(name):
    assert set(LAYOUTS[name].parameters) == set(getattr(daskgmm, name)._get_param_names())


def test_a_server_without_ranges():
    handler = partial(SimpleHTTPRequestHandler, directory=FIXTURES)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert len(daskgmm.load(f"{url}/GMMClassifier.gmm").classes_) == 3
            with pytest.raises(FileNotFoundError):
                daskgmm.load(f"{url}/absent.gmm")
        finally:
            server.shutdown()


def test_summary():
    summary = GaussianMixture(3, random_state=0).fit(TABLE).summary()
    assert list(summary) == ["weight", "rows", "a_mean", "a_sd", "b_mean", "b_sd"]
    groups = TABLE.groupby(LABELS).a
    expected = np.c_[groups.size(), groups.mean(), groups.std(ddof=0)][[0, 2, 1]]
    assert_allclose(summary[["rows", "a_mean", "a_sd"]], expected, rtol=1e-6)


@pytest.mark.parametrize("columns", [pd.array(["b", "a"]), {"b": 0, "a": 0}.keys(), {"b", "a"}])
def test_any_collection_of_columns_is_saved(columns):
    model = GaussianMixture(3, columns=columns, random_state=0).fit(TABLE)
    assert_same_fit(reloaded(model).fit(TABLE), model)
