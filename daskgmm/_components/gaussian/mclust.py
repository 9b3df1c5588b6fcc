"""mclust's 14 models. Each is stored and scored as the nearest of scikit-learn's four types."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from daskgmm._components.component import Cost
from daskgmm._components.gaussian.component import Gaussian
from daskgmm._components.gaussian.covariance import (
    DIAGONAL,
    FULL,
    SPHERICAL,
    TIED,
    CovarianceStructure,
)
from daskgmm._components.gaussian.decomposition import VARYING, Decomposition
from daskgmm._components.gaussian.moments import Moments
from daskgmm._components.gaussian.parameters import GaussianParameters
from daskgmm._components.gaussian.regularization import regularized, where_rows_vary
from daskgmm._components.prior import Prior

MCLUST_NAMES = (
    *("EII", "VII"),
    *("EEI", "VEI", "EVI", "VVI"),
    *("EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV"),
)
SKLEARN_EQUIVALENTS = {"VII": SPHERICAL, "VVI": DIAGONAL, "EEE": TIED, "VVV": FULL}


@dataclass(frozen=True)
class Constrained(Gaussian):
    """Gaussians whose covariances share a volume, a shape or their axes, as the name says."""

    is_separable = False

    def maximize(
        self, statistics: Moments, prior: Prior, previous: GaussianParameters | None
    ) -> GaussianParameters:
        """The prior comes first and the constraint last, so that the constraint holds exactly."""
        structure, parts, centred = self.structure, Decomposition(*self.name), statistics.centred()
        sizes, free_shapes = centred.weight, parts.shape == parts.orientation == VARYING
        estimates = centred.centre, structure.estimate(centred.second, sizes)
        free = regularized(structure, prior, sizes, *estimates, free_shapes)
        start = (previous or free).covariances
        impose = partial(parts.impose, sizes / sizes.sum())
        covariances = where_rows_vary(structure, prior, impose, free.covariances, start)
        return GaussianParameters.of(structure, free.means, covariances)

    def n_parameters(self, k: int) -> int:
        return k * self.d + Decomposition(*self.name).n_parameters(k, self.d)

    def cost(self, k: int) -> Cost:
        own_axes = Decomposition(*self.name).orientation == VARYING
        rows_needed = (FULL if own_axes else DIAGONAL).rows_needed(self.d)
        return super().cost(k)._replace(rows_needed=rows_needed)


def mclust_structure(name: str) -> CovarianceStructure:
    """How a model's covariances are stored."""
    if name in SKLEARN_EQUIVALENTS:
        return SKLEARN_EQUIVALENTS[name]
    return SPHERICAL if name.endswith("II") else DIAGONAL if name.endswith("I") else FULL


def mclust_component(name: str, d: int) -> Gaussian:
    return (Gaussian if name in SKLEARN_EQUIVALENTS else Constrained)(
        d, mclust_structure(name), name
    )


def unconstrained_relatives(name: str) -> tuple[str, ...]:
    """The nearest models without the constraint, which are easier to start."""
    if name not in MCLUST_NAMES or name in SKLEARN_EQUIVALENTS:
        return ()
    return ("VII",) if name.endswith("II") else ("VVI",) if name.endswith("I") else ("VVV", "EEE")
