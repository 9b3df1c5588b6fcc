"""mclust's 14 models. Each is stored and scored as the nearest of scikit-learn's four types."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

from daskgmm._families.covariance import DIAGONAL, FULL, SPHERICAL, TIED
from daskgmm._families.decomposition import EQUAL, VARYING, Decomposition
from daskgmm._families.gaussian import Gaussian, GaussianParameters
from daskgmm._families.moments import Moments

SKLEARN_EQUIVALENTS = {"VII": SPHERICAL, "VVI": DIAGONAL, "EEE": TIED, "VVV": FULL}


@dataclass(frozen=True)
class Renamed(Gaussian):
    """One of scikit-learn's types, under mclust's name."""

    letters: str = field(kw_only=True)

    @property
    def name(self) -> str:
        return self.letters


@dataclass(frozen=True)
class Constrained(Gaussian):
    """Gaussians whose covariances have a part in common, which `model` alone would leave free."""

    decomposition: Decomposition = field(kw_only=True)

    @property
    def name(self) -> str:
        return self.decomposition.name

    def maximize(
        self, statistics: Moments, previous: GaussianParameters | None
    ) -> GaussianParameters:
        """The floor comes first and the constraint last, so that the constraint holds exactly."""
        model, parts, centred = self.model, self.decomposition, statistics.centred()
        sizes, means = centred.weight, centred.centre
        own = model.estimate(centred.second, sizes)
        if self.floor is not None:
            free_form = parts.shape == parts.orientation == VARYING
            means, own, _ = self.floor.apply(model, sizes, means, own, free_form)
        start = own if previous is None else previous.covariances
        impose = partial(parts.impose, sizes / sizes.sum())
        # One shape in several volumes scales every direction, also those without variance.
        if self.floor is None or (parts.volume, parts.shape) == (VARYING, EQUAL):
            return GaussianParameters.of(model, means, impose(own, start))
        covariances = self.floor.where_rows_vary(model, impose, own, start)
        return GaussianParameters.of(model, means, covariances)

    def relatives(self) -> list[Gaussian]:
        """The nearest models without a constraint of this kind."""
        names = ("VVV", "EEE") if self.model.dense else ("VII" if self.model.isotropic else "VVI",)
        return [replace(MCLUST_MODELS[name], floor=self.floor) for name in names]

    def n_parameters(self, k: int, d: int) -> int:
        return k * d + self.decomposition.n_parameters(k, d)

    def rows_needed(self, d: int) -> int:
        own_axes = self.decomposition.orientation == VARYING
        return (FULL if own_axes else DIAGONAL).rows_needed(d)


def _family(letters: str) -> Gaussian:
    if letters in SKLEARN_EQUIVALENTS:
        return Renamed(SKLEARN_EQUIVALENTS[letters], letters=letters)
    model = SPHERICAL if letters.endswith("II") else DIAGONAL if letters.endswith("I") else FULL
    return Constrained(model, decomposition=Decomposition(*letters))


_NAMES = "EII VII EEI VEI EVI VVI EEE VEE EVE VVE EEV VEV EVV VVV"
MCLUST_MODELS = {letters: _family(letters) for letters in _NAMES.split()}
