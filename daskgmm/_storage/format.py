"""Format version 3: every parameter and field that a saved model may hold.

The names here are the file's, and never change. The format grows by parameters, and by optional
fields whose absence means what older files meant. Anything else needs a new version, and a
migration in `migrations.py`.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

VERSION = 3


class NewerFormatError(Exception):
    """The file holds something that a later release added."""


@dataclass(frozen=True)
class Record:
    """An estimator as plain values. One that was never fitted has only `SETTINGS` for fields."""

    name: str
    parameters: Mapping[str, Any]
    fields: Mapping[str, Any]


@dataclass(frozen=True)
class Field:
    """A name that ends in an underscore is the public attribute's."""

    kinds: Any  # for `isinstance`
    required: bool = True


@dataclass(frozen=True)
class Layout:
    parameters: tuple[str, ...]
    fields: Mapping[str, Field]


def _optional(kinds: Any) -> Field:
    return Field(kinds, required=False)


SETTINGS = {
    "transform_output": _optional(str),  # what `set_output` chose
    "requests": _optional(dict),  # by method, what `set_fit_request` and its like chose
}

_COMMON = "n_components", "covariance_type", "random_state", "verbose"
_SPLITTER_INPUT = "columns", "log_features", "missing", "cache_size"
_INPUT = *_SPLITTER_INPUT, "categorical_features"
_EM = "tol", "reg_covar", "max_iter", "n_init", "init_params", "accelerate"
_SINGLE = *_COMMON, *_INPUT, *_EM, "prefix", "warm_start", "verbose_interval"

_FITTED = {
    "columns": Field(tuple),  # of the fitted table; an array's are its positions
    "positions": Field(tuple),  # of the features among them
    "named": Field(bool),
    "dtypes": _optional(tuple),  # of the features; without, `sample` gives floats
    "grids": _optional(np.ndarray),  # that their values lie on: see `decimal_grids.py`
    "ranges": _optional(np.ndarray),  # that synthetic rows keep to: see `ranges.py`
    "flags": _optional(np.ndarray),  # the levels of those that hardly vary: see there too
    "levels": _optional(dict),  # tallies by feature, of the "categories" and of the "amounts"
    "n_passes_": _optional(int),
}

_MIXTURE = _FITTED | {
    "covariance_type": Field(str),  # as fitted
    "weights_": Field(np.ndarray),
    "means_": Field(np.ndarray),
    "covariances_": Field(np.ndarray),
    "precisions_cholesky_": Field(np.ndarray),
    "precisions_": Field(np.ndarray),
    "category_proba_": _optional(dict),
    "zero_proba_": _optional(dict),
    # A model that was set by hand has no history.
    "weight_seen_": _optional(Real),
    "converged_": _optional(bool),
    "n_iter_": _optional(int),
    "lower_bound_": _optional(Real | np.ndarray),
    "lower_bounds_": _optional(list),
}

LAYOUTS = {
    "GaussianMixture": Layout(
        (
            *_SINGLE,
            "weights_init",
            "means_init",
            "precisions_init",
            "forgetting",
            "n_factors",
            "noise",
            "frozen",
        ),
        _MIXTURE
        | {
            # A model has the first three, or if its type is "factor" the other two.
            "covariances_": _optional(np.ndarray),
            "precisions_cholesky_": _optional(np.ndarray),
            "precisions_": _optional(np.ndarray),
            "loadings_": _optional(np.ndarray),
            "uniquenesses_": _optional(np.ndarray),
            "noise_weight_": _optional(Real),  # with the box, if the model has a background
            "noise_box_": _optional(np.ndarray),
            # `partial_fit` continues from these two. "floor" is the prior, and "scatter" holds the
            # covariances before regularisation. For factor analysers it has q rows of loadings and
            # then the uniquenesses. With categorical columns it is a dict, with that array as
            # "numbers" and the counts of the levels as "counts".
            "scatter": _optional(np.ndarray | dict),
            "floor": _optional(dict),
        },
    ),
    "BayesianGaussianMixture": Layout(
        (
            *_SINGLE,
            "weight_concentration_prior_type",
            "weight_concentration_prior",
            "mean_precision_prior",
            "mean_prior",
            "degrees_of_freedom_prior",
            "covariance_prior",
        ),
        _MIXTURE
        | {
            "weight_concentration_": Field(tuple | np.ndarray),
            "mean_precision_": Field(np.ndarray),
            "degrees_of_freedom_": Field(Real | np.ndarray),
            "weight_concentration_prior_": Field(Real),
            "mean_precision_prior_": Field(Real),
            "mean_prior_": Field(np.ndarray),
            "degrees_of_freedom_prior_": Field(Real),
            "covariance_prior_": Field(Real | np.ndarray),
            "stick_order": _optional(np.ndarray),  # of a Dirichlet process, after `align_to`
        },
    ),
    "GaussianMixtureSearch": Layout(
        (*_COMMON, *_INPUT, *_EM, "prefix", "criterion", "n_factors", "noise"),
        _FITTED
        | {
            "best_estimator_": Field(Record),
            "best_params_": Field(dict),
            "results_": Field(pd.DataFrame),
            "n_iter_": Field(int),
        },
    ),
    "GMMClusterer": Layout(
        (*_INPUT, "random_state", "verbose", "prefix", "n_clusters", "min_cluster_size", "noise"),
        _FITTED
        | {
            "gmm_": Field(Record),
            "linkage_": Field(np.ndarray),
            "component_clusters_": Field(np.ndarray),
            "cuts_": Field(pd.DataFrame),
            "other_trees": Field(list),  # any other mixture that can be cut, with its linkage
        },
    ),
    "GMMClassifier": Layout(
        (*_COMMON, *_INPUT, "prefix", "mixture", "priors", "semi_supervised", "calibrate"),
        _FITTED
        | {
            "classes_": Field(np.ndarray),
            "priors_": Field(np.ndarray),
            "gmms_": Field(dict),
            "ensemble": _optional(dict),  # without it, the classifier is Bayes' rule on `gmms_`
            "label_name": _optional(Hashable),
            "label_dtype": Field(np.dtype | pd.api.extensions.ExtensionDtype),
        },
    ),
    "GMMOutlierDetector": Layout(
        (
            *_COMMON,
            *_INPUT,
            "prefix",
            "mixture",
            "method",
            "threshold",
            "max_group_weight",
            "contamination",
            "novelty",
        ),
        _FITTED
        | {
            "gmms_": Field(list),
            "light_": Field(list),
            "offset_": Field(Real),
            "method": Field(str),  # as fitted
            "leads": Field(list),  # for each mixture, its components' markdown beyond the fixed one
            "views": _optional(list),  # length, median and spread of each run of mixtures to blend
            "stray_level": _optional(Real),  # below which the last mixture's score counts
            "mode": _optional(Real),  # of the fitted scores, for the method "stddev"
            "deviation": _optional(Real),  # of the scores below the mode
        },
    ),
    "PerGroup": Layout(
        ("estimator", "by", "pooling"),
        {
            "global_": Field(Record),
            "pooling_": Field(Real),
            "n_passes_": Field(int),
            "key_positions": Field(tuple),  # of the columns `by`, among those of `global_`
            "models": Field(dict),  # arrays with an axis of groups: see `_groups/model.py`
        },
    ),
    "GMMFeatureSplitter": Layout(
        (*_COMMON, *_SPLITTER_INPUT, "mixture", "output", "threshold"),
        _FITTED
        | {
            "gmms_": Field(dict),
            "cut_points_": Field(dict),
            "single_values": _optional(dict),  # by column: components without spread, and their z
        },
    ),
}


# A model predicts the same without these fields. It needs every other one that it was saved with.
_DISPENSABLE = {
    *SETTINGS,
    *("dtypes", "grids", "ranges", "flags", "scatter", "floor", "label_name"),
    *("n_passes_", "weight_seen_", "converged_", "n_iter_", "lower_bound_", "lower_bounds_"),
}


def needed_fields(record: Record) -> list[str]:
    """The optional fields that this model needs. The file lists them, so that a loss shows."""
    optional = {name for name, field in LAYOUTS[record.name].fields.items() if not field.required}
    return sorted(record.fields.keys() & optional - _DISPENSABLE)


def _implied_fields(record: Record) -> list[str]:
    """Older files list no needed fields, but weights that leave room for noise show its loss."""
    weights = record.fields.get("weights_")
    has_room = isinstance(weights, np.ndarray) and not np.isclose(weights.sum(), 1)
    return ["noise_weight_"] if record.parameters.get("noise") and has_room else []


def check(record: Record, needed: Collection[str] = ()) -> Record:
    """The record, if it holds all that it needs and only what its layout declares."""
    layout = LAYOUTS[record.name]
    declared = {**SETTINGS, **layout.fields}
    unknown = [name for name in record.parameters if name not in layout.parameters]
    unknown += [name for name in record.fields if name not in declared]
    if unknown:
        raise NewerFormatError(f"holds {unknown[0]!r}, which is newer than this daskgmm")
    needed = {*needed, *_implied_fields(record)}
    fitted = not record.fields.keys() <= SETTINGS.keys()
    for name, field in declared.items():
        if name in record.fields:
            if not isinstance(record.fields[name], field.kinds):
                raise ValueError(f"{name} is a {type(record.fields[name]).__name__}")
        elif name in needed or (fitted and field.required):
            raise ValueError(f"{name} is missing")
    return record
