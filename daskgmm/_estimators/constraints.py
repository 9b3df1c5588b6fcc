"""Constraints on parameters. scikit-learn has no public name for them, so only this imports it."""

from __future__ import annotations

from numbers import Integral, Real

from sklearn.utils._param_validation import Interval, StrOptions

from daskgmm._model.registry import COVARIANCE_TYPES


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
