"""The search for labels in float32, against the argmax in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskgmm._kernels.compiled import label_search, launch
from daskgmm._kernels.launch import Kernel
from daskgmm._kernels.sweep import DIAGONAL, ISOTROPIC
from daskgmm._types import Rows


def along_a_line(rng, k, d):
    """Log weights, means and sds, like those of image patches: of any brightness and contrast."""
    contrasts = rng.lognormal(0, 1, (k, 1))
    means = rng.uniform(0, 100, (k, 1)) + contrasts * rng.normal(size=(k, d))
    return np.log(rng.dirichlet(np.ones(k))), means, contrasts * rng.uniform(0.5, 2, (k, d))


def draw(rng, means, sds, n):
    labels = rng.integers(len(means), size=n)
    return rng.normal(means[labels], sds[labels])


def share_searched(log_weights, means, sds, X, **settings):
    """Checks the labels, and tells how many of them the search found."""
    constants = log_weights - np.log(sds * np.ones(X.shape[1])).sum(axis=1)
    squares = [(((X - mean) / sd) ** 2).sum(axis=1) for mean, sd in zip(means, sds, strict=True)]
    kernel = Kernel(DIAGONAL if sds.shape[1] > 1 else ISOTROPIC, constants, means, 1 / sds)
    real, left = label_search.LabelSearch.label, [np.arange(len(X))]
    with pytest.MonkeyPatch.context() as patch:
        if settings:
            patch.setattr(launch, "_LEAST_SPREAD", 0)
        for name, value in settings.items():
            patch.setattr(label_search, name, value)
        patch.setattr(
            label_search.LabelSearch, "label", lambda *a: left.append(real(*a)) or left[-1]
        )
        labels = kernel.labels(Rows(X))
    assert (labels == (constants - np.transpose(squares) / 2).argmax(axis=1)).all()
    return 1 - len(left[-1]) / len(X)


FORCED = {"LEAST_COMPONENTS": 1, "LEAST_ROWS": 1}


@given(
    n=st.sampled_from([1, 15, 64, 65, 300]),
    d=st.sampled_from([16, 17, 30, 70]),
    k=st.sampled_from([1, 2, 17, 100]),
    isotropic=st.booleans(),
    order=st.sampled_from("CF"),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_any_shape(n, d, k, isotropic, order, dtype):
    rng = np.random.default_rng((n, d, k))
    log_weights, means, sds = along_a_line(rng, k, d)
    sds = sds[:, :1] if isotropic else sds
    X = np.asarray(draw(rng, means, sds, n), dtype, order=order)
    share = share_searched(log_weights, means, sds, X, _MOST_ROWS=128, **FORCED)
    assert share > 0.9 or k < 100  # with few components, the search gives up


@pytest.mark.parametrize("gap", [0, 1e-9, 1e-6, 1e-4, 1e-2])
def test_near_ties_are_left_to_float64(gap):
    rng = np.random.default_rng(1)
    log_weights, means, sds = (np.concatenate([a, a]) for a in along_a_line(rng, 20, 24))
    means[20:] += gap * sds[20:] * rng.normal(size=(20, 24))
    share = share_searched(log_weights, means, sds, draw(rng, means, sds, 500), **FORCED)
    assert share == 0 or gap > 1e-6


@pytest.mark.parametrize("fault", ["offset", "far", "units", "range", "dead", "wild rows"])
def test_what_float32_cannot_hold(fault):
    rng = np.random.default_rng(2)
    log_weights, means, sds = along_a_line(rng, 40, 20)
    if fault == "offset":
        means += 1.7e9
    elif fault == "far":
        means = means[:10].repeat(4, axis=0) * np.repeat(10.0 ** np.arange(10), 4)[:, None]
        means += rng.normal(size=means.shape)
    elif fault == "units":
        units = 10.0 ** rng.uniform(-60, 60, 20)
        means, sds = means * units, sds * units
    elif fault == "range":
        sds[:5], sds[5:10], means[5:10] = sds[:5] * 1e45, sds[5:10] * 1e-45, means[5:10] * 1e-45
    elif fault == "dead":
        log_weights[::3], log_weights[1::3] = -np.inf, -700
    X = draw(rng, means, sds, 400)
    if fault == "wild rows":
        X[::4] *= 10.0 ** np.linspace(1, 60, 100)[:, None]
    share_searched(log_weights, means, sds, X, **FORCED)


def test_it_serves_only_where_it_pays():
    rng = np.random.default_rng(3)
    log_weights, means, sds = along_a_line(rng, 300, 32)
    assert share_searched(log_weights, means, sds, draw(rng, means, sds, 3000)) > 0.99
    sds, scattered = np.full_like(sds, 300), rng.normal(0, 900, means.shape)
    assert share_searched(log_weights, scattered, sds, draw(rng, scattered, sds, 3000)) == 0
    assert share_searched(log_weights, means, sds, draw(rng, means, sds, 3000)) < 0.5
