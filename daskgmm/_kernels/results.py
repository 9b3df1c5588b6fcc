"""What a sweep over rows is asked for, and what it returns."""

from __future__ import annotations

from typing import NamedTuple

from daskgmm._types import FloatArray, IntArray


class SweepResult(NamedTuple):
    """What a sweep found. What was not asked for is empty."""

    log_likelihood: float  # Σ w log p(x)
    entropy: float  # -Σ w log max r
    weight: FloatArray  # (k,)
    first: FloatArray  # (k, d), about the means
    second: FloatArray  # (k, d, d), (1, d, d) or (k, d), about the means
    log_density: FloatArray  # (n,)
    labels: IntArray  # (n,)
    proba: FloatArray  # (n, k), times the rows' weights
    missing_entropy: (
        FloatArray | float
    )  # (n,): minus the expected log density of the missing values
    imputed: FloatArray  # (n, d)


class Wanted(NamedTuple):
    moments: bool = False
    scores: bool = False
    proba: bool = False
    impute: bool = False
    only_labels: bool = False
