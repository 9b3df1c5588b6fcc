"""Every way to score the cells of a discriminant, against SciPy's Student's t."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, logsumexp
from scipy.stats import multivariate_t

import daskgmm
from daskgmm._classification.discriminants import CellSums, Partition, Recipe, fit_discriminant


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("d", "cells", "n_rows", "low_rank"),
    [
        (3, [4, 1, 2], 30, False),
        (8, [1, 1, 1], 30, False),
        (41, [3, 2], 4, True),
        (9, [4, 4], 1, True),
    ],
)
def test_cells_have_the_density_of_a_shrunk_student(d, cells, n_rows, low_rank, compiled):
    rng = np.random.default_rng(d)
    classes = [rng.normal(rng.normal(0, 3, (k, 1, d)), 0.3, (k, n_rows, d)) for k in cells]
    sums = [
        CellSums(np.full(len(own), n_rows * 1.0), own.sum(axis=1), own.mT @ own) for own in classes
    ]
    recipe = Recipe(Partition("standard", max(cells)), shrinkage=0.1, ridge=0.05)
    model = fit_discriminant(recipe, sums, np.ones(len(cells)))
    assert (model.low_rank is not None) == low_rank

    new = rng.normal(size=(301, d)) * np.geomspace(0.1, 100, 301)[:, None]
    centred = np.vstack([(own - own.mean(axis=(0, 1))).reshape(-1, d) for own in classes])
    shared = centred.T @ centred / len(centred) + 0.05 * np.eye(d)
    share = 0.9 * n_rows / (n_rows + 3)

    def log_density(cell):
        shape = share * np.cov(cell, rowvar=False, bias=True) if n_rows > 1 else 0.0
        return multivariate_t(cell.mean(axis=0), shape + (1 - share) * shared, 8).logpdf(new)

    joint = [logsumexp(list(map(log_density, own)), axis=0) for own in classes]
    truth = log_softmax(joint, axis=0).clip(min=-25)
    assert_allclose(model.evidence(new.T, compiled), truth, atol=1e-9)
    assert_allclose(model.evidence(new.T[:, :1], compiled), truth[:, :1], atol=1e-9)


def test_a_wide_table_with_few_rows_is_saved_bit_for_bit(tmp_path):
    y, signs = np.arange(96) % 6, np.resize([-1, -1, 1, 1, 1], (96, 1))
    for seed in range(5, 15):  # until the fit chooses such cells
        rng = np.random.default_rng(seed)
        X = 2 * rng.normal(size=(96, 60)) + rng.normal(size=(6, 60))[y] * signs
        model = daskgmm.GMMClassifier(random_state=seed).fit(X, y)
        if has_low_rank := any(each.low_rank for each in model._ensemble.discriminants):
            break
    assert has_low_rank
    model.save(tmp_path / "model")
    assert_array_equal(daskgmm.load(tmp_path / "model").predict_proba(X), model.predict_proba(X))
