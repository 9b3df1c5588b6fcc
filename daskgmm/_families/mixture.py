"""A mixture: components of one family, and their weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskgmm._families.box import Background
from daskgmm._families.family import Density, Family, Parameters
from daskgmm._types import NOISE, FloatArray, IntArray


@dataclass(frozen=True)
class Mixture:
    family: Family
    sizes: FloatArray  # (k,): the weight of the rows in each component
    parameters: Parameters

    def __getitem__(self, components: np.ndarray) -> Mixture:
        return Mixture(self.family, self.sizes[components], self.parameters[components])

    @property
    def k(self) -> int:
        return len(self.sizes)

    @property
    def weights(self) -> FloatArray:
        """Among the rows that are no noise, so they sum to 1."""
        return self.sizes / self.sizes.sum()

    @property
    def shares(self) -> FloatArray:
        """Of all rows. The background has the rest."""
        return self.weights * (1 - self.noise_weight)

    @property
    def background(self) -> Background | None:
        return self.family.background(self.parameters)

    @property
    def noise_weight(self) -> float:
        return self.background.weight if self.background else 0.0

    @property
    def foreground(self) -> Mixture:
        """Without the background."""
        family, parameters = self.family.foreground(self.parameters)
        return Mixture(family, self.sizes, parameters)

    @property
    def normal_part(self) -> Mixture:
        """Of the numeric columns, without the background."""
        family, parameters = self.family.normal_part(self.parameters)
        return Mixture(family, self.sizes, parameters)

    @property
    def centres(self) -> FloatArray:
        return self.family.centres(self.parameters)

    @property
    def means(self) -> FloatArray:
        return self.family.means(self.parameters)

    @property
    def variances(self) -> FloatArray:
        return self.family.variances(self.parameters)

    @property
    def settings(self) -> dict[str, Any]:
        """The parameters of `GaussianMixture` that ask for a mixture like this."""
        return {"n_components": self.k} | self.family.settings(self.means.shape[1])

    @property
    def n_parameters(self) -> int:
        return count_parameters(self.family, *self.means.shape)

    @property
    def density(self) -> Density:
        return self.family.density(log(self.weights), self.parameters)

    def ascending(self) -> IntArray:
        """The order of the means, by first feature first."""
        return np.lexsort(self.centres.T[::-1])

    def draw(
        self, n: int, rng: np.random.Generator, grouped: bool = False
    ) -> tuple[FloatArray, IntArray]:
        """Random rows and their components, in random order unless `grouped` by component."""
        labels = rng.choice(self.k, n, p=self.weights)
        if self.background:
            labels[rng.random(n) < self.noise_weight] = NOISE
        if grouped:
            labels.sort()
        return self.family.draw(self.parameters, labels, rng), labels


def count_parameters(family: Family, k: int, d: int) -> int:
    """The free parameters of a mixture, its weights included."""
    return family.n_parameters(k, d) + k - 1


def log(probabilities: FloatArray) -> FloatArray:
    """The logarithm, which is -inf at 0 without a warning."""
    with np.errstate(divide="ignore"):
        return np.log(probabilities)
