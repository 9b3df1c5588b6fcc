"""Random mixtures, and their conditionals by the textbook's formulas."""

import numpy as np
from scipy import stats
from scipy.special import softmax

from daskgmm import GaussianMixture


def by_hand(kind, k, d, seed):
    """A model whose columns have very different units, and its (k, d, d) covariances."""
    rng = np.random.default_rng(seed)
    units = np.ones(d) if kind == "spherical" else 10 ** rng.uniform(-3, 3, d)
    model = GaussianMixture(k, covariance_type=kind, missing="marginalize")
    model.weights_, model.means_ = rng.dirichlet([5] * k), rng.normal(size=(k, d)) * units
    loadings = rng.normal(size=(k, d, min(d, 2))) * units[:, None]
    uniquenesses = rng.uniform(0.2, 1, (k, 1 if kind == "spherical" else d)) * units**2
    covariances = uniquenesses[:, None] * np.eye(d)
    if kind in ("full", "tied", "factor"):
        covariances += loadings @ loadings.mT
    if kind == "tied":
        covariances[:] = covariances[0]
    if kind == "factor":
        model.loadings_, model.uniquenesses_ = loadings, uniquenesses
    else:
        shapes = {"tied": covariances[0], "diag": uniquenesses, "spherical": uniquenesses[:, 0]}
        model.covariances_ = shapes.get(kind, covariances)
    return model, covariances


def given_cells(model, covariances, row):
    """Each component's weight, and its mean and covariance of the row's holes."""
    seen, found = ~np.isnan(row), []
    for weight, mean, covariance in zip(model.weights_, model.means_, covariances, strict=True):
        sds = np.sqrt(covariance.diagonal())
        z, correlations = ((row - mean) / sds)[seen], covariance / np.outer(sds, sds)
        inner, links = correlations[np.ix_(seen, seen)], correlations[np.ix_(~seen, seen)]
        slopes, joint = links @ np.linalg.inv(inner), np.log(weight)
        if seen.any():
            joint += stats.multivariate_normal.logpdf(z, cov=inner) - np.log(sds[seen]).sum()
        left, own = correlations[np.ix_(~seen, ~seen)] - slopes @ links.T, sds[~seen]
        found.append((joint, mean[~seen] + slopes @ z * own, left * np.outer(own, own)))
    joints, means, lefts = map(np.array, zip(*found, strict=True))
    return softmax(joints), means, lefts


def conditionals(model, covariances, row, i):
    """Each component's weight, mean and sd for cell i, given the row's others."""
    row = np.where(np.arange(len(row)) == i, np.nan, row)
    weights, means, lefts = given_cells(model, covariances, row)
    at = np.isnan(row[:i]).sum()
    return weights, means[:, at], np.sqrt(lefts[:, at, at])
