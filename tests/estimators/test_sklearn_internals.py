"""What the estimators assume of scikit-learn beyond its public interface.

If a test here fails, scikit-learn has changed: mend the module of `daskgmm._estimators` it names.
"""

import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import BaseEstimator, TransformerMixin, clone

import daskgmm
from daskgmm._estimators import constraints


def validate(rule, value):
    class Plain(BaseEstimator):
        _parameter_constraints = {"knob": [rule]}  # noqa: RUF012

        def __init__(self, knob):
            self.knob = knob

    Plain(value)._validate_params()


def test_private_names_are_imported_in_one_file():
    private = re.compile(r"^\s*(from|import) sklearn\b.*[. ]_[a-z]", re.MULTILINE)
    files = Path(daskgmm.__file__).parent.rglob("*.py")
    importers = {file.stem for file in files if private.search(file.read_text("utf-8"))}
    assert importers == {"constraints"}


@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        (constraints.COUNT, 1, 0),
        (constraints.COUNT, np.int8(2), 2.0),
        (constraints.between(0, 1, "left"), 0, 1),
        (constraints.POSITIVE, 1e300, np.nan),
        (constraints.one_of("a", "b"), "b", "c"),
        ("array-like", [1], 1),
        ("boolean", np.True_, "yes"),
        ("random_state", np.random.RandomState(0), -1),
        ("verbose", True, -1),
        (None, None, 0),
    ],
)
def test_constraints_are_checked_by_validate_params(rule, good, bad):
    validate(rule, good)
    with pytest.raises(ValueError, match="'knob' parameter of Plain must be"):
        validate(rule, bad)


def test_constraints_read_their_options_when_they_are_checked():
    rule, names = constraints.one_of("a"), {"a": 1}
    rule.options = names.keys()
    names["later"] = 2
    validate(rule, "later")
    with pytest.raises(ValueError, match="'later'"):
        validate(rule, "never")


def test_base_keeps_its_output_setting_where_clone_and_pipelines_look():
    class Theirs(TransformerMixin, BaseEstimator):
        def transform(self, X): ...

        def get_feature_names_out(self): ...

    theirs = Theirs().set_output(transform="pandas")
    ours = daskgmm.GaussianMixture().set_output(transform="pandas")
    assert vars(theirs) == {"_sklearn_output_config": ours._sklearn_output_config}
    assert clone(ours)._transform_output == "pandas"


def test_base_switches_off_the_wrapper_that_would_compute_lazy_results():
    def transform(self, X, append=False): ...

    assert type("Theirs", (TransformerMixin,), {"transform": transform}).transform is not transform
    assert type("Ours", (daskgmm.GaussianMixture,), {"transform": transform}).transform is transform
