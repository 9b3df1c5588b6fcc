"""Constraints on parameters. scikit-learn has no public name for them, so only this imports it."""

from __future__ import annotations

import inspect
from functools import cache
from numbers import Integral, Real
from typing import Any

from sklearn.utils._param_validation import Interval, StrOptions, validate_parameter_constraints

from daskgmm._model.registry import COVARIANCE_TYPES


def check_parameters(estimator: Any) -> None:
    """As scikit-learn checks them. Defaults are skipped, which saves a tenth of a small fit."""
    kind: Any = type(estimator)
    values = ((name, getattr(estimator, name), default) for name, default in _defaults(kind))
    given = {name: value for name, value, default in values if value is not default}
    validate_parameter_constraints(estimator._parameter_constraints, given, kind.__name__)


@cache
def _defaults(kind: type) -> list[tuple[str, Any]]:
    parameters = inspect.signature(kind).parameters
    return sorted((name, parameter.default) for name, parameter in parameters.items())


def one_of(*names: str) -> StrOptions:
    return StrOptions(set(names))


def between(low: float, high: float | None, closed: str) -> Interval:
    return Interval(Real, low, high, closed=closed)


COUNT = Interval(Integral, 1, None, closed="left")
COUNT_OR_ZERO = Interval(Integral, 0, None, closed="left")
NOT_NEGATIVE, POSITIVE = between(0, None, "left"), between(0, None, "neither")
AUTO = one_of("auto")
COVARIANCE_TYPE = one_of(*COVARIANCE_TYPES)
COVARIANCE_TYPE.options = COVARIANCE_TYPES  # a view, so that types registered later count
