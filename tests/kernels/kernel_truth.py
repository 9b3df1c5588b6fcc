"""Mixtures for the kernels' tests, and what NumPy and SciPy find for them."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from daskgmm._kernels.launch import Kernel
from daskgmm._kernels.sweep import DIAGONAL, ISOTROPIC, SHARED, TRIANGULAR

FORMS = {"full": TRIANGULAR, "tied": SHARED, "diag": DIAGONAL, "spherical": ISOTROPIC}


@dataclass
class Gaussians:
    name: str
    log_weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray  # (k, d, d), whatever the form

    @classmethod
    def random(cls, rng, name, k, d, gap=1.0):
        roots = rng.normal(size=(k, d, d))
        covariances = roots @ roots.mT / d + np.eye(d)
        if name == "tied":
            covariances[:] = covariances[0]
        elif name == "diag":
            covariances *= np.eye(d)
        elif name == "spherical":
            covariances = covariances[:, :1, :1] * np.eye(d)
        weights = rng.random(k) + 0.1
        return cls(name, np.log(weights / weights.sum()), rng.normal(0, gap, (k, d)), covariances)

    def draw(self, rng, n):
        labels = rng.integers(len(self.means), size=n)
        noise = rng.normal(size=(n, self.means.shape[1], 1))
        return self.means[labels] + (np.linalg.cholesky(self.covariances)[labels] @ noise)[..., 0]

    def arguments(self):
        d = self.means.shape[1]
        roots = np.linalg.cholesky(self.covariances)
        factors = np.array([solve_triangular(root, np.eye(d), lower=True).T for root in roots])
        scales = factors.diagonal(axis1=1, axis2=2)
        constants = self.log_weights + np.log(scales).sum(axis=1) - d / 2 * np.log(2 * np.pi)
        by_name = {"full": factors, "tied": factors[:1], "diag": scales, "spherical": scales[:, :1]}
        return FORMS[self.name], constants, self.means, by_name[self.name]

    def log_joint(self, X):
        """(n, k)"""
        roots = np.linalg.cholesky(self.covariances)
        pairs = zip(roots, self.means, strict=True)
        white = (solve_triangular(root, (X - mean).T, lower=True) for root, mean in pairs)
        squares = np.column_stack([(each**2).sum(axis=0) for each in white])
        log_dets = np.log(roots.diagonal(axis1=1, axis2=2) * np.sqrt(2 * np.pi)).sum(axis=1)
        return self.log_weights - log_dets - squares / 2

    def kernel(self):
        return Kernel(*self.arguments())


def in_layout(name, scatters):
    if name in ("diag", "spherical"):
        return scatters.diagonal(axis1=1, axis2=2)
    return scatters.sum(axis=0, keepdims=True) if name == "tied" else scatters


def moments(name, X, resp, centres):
    """Given (n, k) weighted responsibilities."""
    centred = X - centres[:, None]
    weighted = resp.T[:, :, None] * centred
    return resp.sum(axis=0), weighted.sum(axis=1), in_layout(name, weighted.mT @ centred)
