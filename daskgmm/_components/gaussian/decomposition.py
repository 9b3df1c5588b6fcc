"""Covariances as Σⱼ = λⱼ Dⱼ Aⱼ Dⱼᵀ: a volume λ, a diagonal shape A with |A| = 1, and axes D.

Each part is equal in all components (E), varies (V) or is the identity (I), as in mclust. Given the
components' own covariances Sⱼ and their shares nⱼ of the rows, the likeliest Σⱼ minimise

    Σⱼ nⱼ (log|Σⱼ| + tr(Σⱼ⁻¹ Sⱼ))

Each part is found in turn, given the others (Celeux and Govaert, 1995). One such cycle is enough,
since the next M-step goes on from it. Volume and shape see only the *spreads*, diag(Dⱼᵀ Sⱼ Dⱼ): the
variances along the axes.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskgmm._components.statistics import DegenerateError
from daskgmm._types import ROUNDING, FloatArray

EQUAL, VARYING, IDENTITY = "EVI"


@dataclass(frozen=True)
class Decomposition:
    volume: str
    shape: str
    orientation: str

    @property
    def name(self) -> str:
        return self.volume + self.shape + self.orientation

    def n_parameters(self, k: int, d: int) -> int:
        copies = {EQUAL: 1, VARYING: k, IDENTITY: 0}
        return (
            copies[self.volume]
            + copies[self.shape] * (d - 1)
            + copies[self.orientation] * d * (d - 1) // 2
        )

    def impose(self, shares: FloatArray, own: FloatArray, start: FloatArray) -> FloatArray:
        """Covariances of this kind that are close to `own`. They are no less likely than `start`.

        `own`, `start` and the result are (k, d, d), or diagonals if the orientation is I.
        """
        if not (own if own.ndim == 2 else _diagonals(own)).min() > 0:
            raise DegenerateError
        if self.orientation == IDENTITY:
            return self._variances(own, shares, _geometric_mean(start))
        if self.orientation == VARYING:
            # The longest axis of each component takes the longest of the shape, and so on.
            axes = _principal_axes(own)
            spreads = _diagonals(axes.mT @ own @ axes)
            variances = self._variances(spreads, shares, _volumes_of(start))
        else:
            axes, variances = self._on_common_axes(own, shares, start)
        roots = axes * np.sqrt(variances)[:, None, :]
        return roots @ roots.mT

    def _variances(
        self, spreads: FloatArray, shares: FloatArray, volumes: FloatArray
    ) -> FloatArray:
        """(k, d): λⱼAⱼ on given axes. Only an equal shape depends on the `volumes` so far."""
        shapes = self._shapes(spreads, shares / volumes)
        return self._volumes(spreads / shapes, shares)[:, None] * shapes

    def _shapes(self, spreads: FloatArray, weights: FloatArray) -> FloatArray:
        """(k, d), or (1, d) for all components."""
        if not spreads.min() > 0:
            raise DegenerateError
        if self.shape == IDENTITY:
            return np.ones((1, spreads.shape[1]))
        if self.shape == EQUAL:
            spreads = weights[None] @ spreads
        return spreads / _geometric_mean(spreads)[:, None]

    def _volumes(self, relative_spreads: FloatArray, shares: FloatArray) -> FloatArray:
        """(k,)"""
        volumes = relative_spreads.sum(axis=1) / relative_spreads.shape[1]
        return np.full(len(shares), shares @ volumes) if self.volume == EQUAL else volumes

    def _on_common_axes(
        self, own: FloatArray, shares: FloatArray, start: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """(d, d) axes, and (k, d) variances along them."""
        volumes = _volumes_of(start)
        if self.shape == EQUAL:
            axes = _principal_axes(_weighted_sum(own, shares / volumes))
            return axes, self._variances(_diagonals(axes.T @ own @ axes), shares, volumes)
        # Matrices that share their axes share them with any sum. Uneven weights avoid ties.
        axes = _principal_axes(_weighted_sum(start, np.sqrt(shares + _uneven(shares)) / volumes))
        turned = axes.T @ own @ axes
        variances = self._variances(_diagonals(turned), shares, volumes)
        rotation, turned = _turn(turned, shares[:, None] / variances)
        return axes @ rotation, self._variances(_diagonals(turned), shares, volumes)


def _turn(turned: FloatArray, precisions: FloatArray) -> tuple[FloatArray, FloatArray]:
    """A rotation R that lowers Σⱼ pⱼ · diag(Rᵀ Bⱼ R), and the new Rᵀ Bⱼ R.

    Turning axes a and b alone by θ adds u (cos 2θ - 1) + v sin 2θ, which is lowest in closed form.
    All pairs turn by their own best angles at once, and by less if that overshoots. Unlike a
    majorisation by the largest eigenvalue, this does not slow down on columns of unlike scales.
    """
    spreads = _diagonals(turned)
    products, mixed = precisions.T @ spreads, np.einsum("ja,jab->ab", precisions, turned)
    half = products.diagonal() - products
    angles = np.triu(np.arctan2(mixed - mixed.T, -(half + half.T) / 2), 1) / 2
    angles -= angles.T
    identity = np.eye(len(angles))
    while np.vdot(angles, angles) > ROUNDING:  # the gain is of the order of this square
        angles /= 2
        rotation = np.linalg.solve(identity - angles, identity + angles)  # Cayley's transform
        tried = rotation.T @ turned @ rotation
        if np.vdot(precisions, _diagonals(tried)) <= products.trace():
            return rotation, tried
    return identity, turned


def _principal_axes(matrices: FloatArray) -> FloatArray:
    """Eigenvectors, by ascending eigenvalue.

    LAPACK keeps the short axes of columns of very unlike scales only if the large ones come first.
    """
    d = matrices.shape[-1]
    order = np.argsort(-_diagonals(matrices).reshape(-1, d).sum(axis=0))
    try:
        axes = np.linalg.eigh(matrices.take(order, -1).take(order, -2))[1]
    except np.linalg.LinAlgError:
        raise DegenerateError from None
    return axes.take(np.argsort(order), -2)


def _uneven(shares: FloatArray) -> FloatArray:
    return np.arange(len(shares)) / len(shares) ** 2


def _weighted_sum(matrices: FloatArray, weights: FloatArray) -> FloatArray:
    return np.einsum("j,jab->ab", weights, matrices)


def _diagonals(matrices: FloatArray) -> FloatArray:
    return matrices.diagonal(axis1=-2, axis2=-1)


def _geometric_mean(values: FloatArray) -> FloatArray:
    return np.exp(np.log(values).sum(axis=1) / values.shape[1])


def _volumes_of(matrices: FloatArray) -> FloatArray:
    return np.exp(np.linalg.slogdet(matrices)[1] / matrices.shape[1])
