"""A mixture: a model, with the parameters and the weights of its clusters."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskgmm._model.density import Density
from daskgmm._model.model import Model, bounded_noise
from daskgmm._model.values import ModelParameters
from daskgmm._types import NOISE, FloatArray, IntArray


@dataclass(frozen=True)
class Mixture:
    model: Model
    sizes: FloatArray  # (k,): the weight of the rows in each cluster
    parameters: ModelParameters

    def __getitem__(self, clusters: np.ndarray) -> Mixture:
        return Mixture(self.model, self.sizes[clusters], self.parameters[clusters])

    @property
    def k(self) -> int:
        return len(self.sizes)

    @property
    def weights(self) -> FloatArray:
        """Among the rows that are not noise, so they sum to 1."""
        return self.sizes / self.sizes.sum()

    @property
    def shares(self) -> FloatArray:
        """Among all rows. The background has the rest."""
        return self.weights * (1 - self.parameters.noise)

    @property
    def background(self) -> Mixture | None:
        """As a mixture of one cluster, whose size is its share of all rows."""
        if (background := self.model.background) is None:
            return None
        return Mixture(background.model, np.array([self.parameters.noise]), background.parameters)

    def with_noise(self, model: Model, share: float) -> Mixture:
        """The same clusters under a model whose background, if any, has this share of the rows."""
        noise = 0.0 if model.background is None else bounded_noise(share)
        return Mixture(model, self.sizes, replace(self.parameters, noise=noise))

    @property
    def numeric(self) -> Any:
        """The parameters of the first block, which has the numeric columns."""
        return self.parameters.blocks[0]

    @property
    def numeric_part(self) -> Mixture:
        """The same clusters on the first block alone, and without a background."""
        model = Model(self.model.components[:1])
        return Mixture(model, self.sizes, ModelParameters((self.numeric,)))

    @property
    def centres(self) -> FloatArray:
        """The (k, d) means of the numeric columns, and then the probabilities of all levels."""
        return self.model.moments(self.parameters).means

    @property
    def means(self) -> FloatArray:
        """(k, d): of the numeric columns."""
        return self.centres[:, : self.model.n_numeric]

    @property
    def variances(self) -> FloatArray:
        """(k, d): of the numeric columns."""
        return self.model.moments(self.parameters).variances[:, : self.model.n_numeric]

    @property
    def level_proba(self) -> FloatArray:
        """(k, slots): the probabilities of the encoding's levels."""
        return self.centres[:, self.model.n_numeric :]

    @property
    def settings(self) -> dict[str, Any]:
        """The parameters of `GaussianMixture` that ask for a mixture like this."""
        return {"n_components": self.k} | self.model.settings

    @property
    def n_parameters(self) -> int:
        return self.model.n_parameters(self.k)

    @property
    def density(self) -> Density:
        return Density(self.model, log(self.weights), self.parameters)

    def ascending(self) -> IntArray:
        """The clusters in the order of their means, with the first feature deciding first."""
        return np.lexsort(self.centres.T[::-1])

    def draw(
        self, n: int, rng: np.random.Generator, grouped: bool = False
    ) -> tuple[FloatArray, IntArray]:
        """Random rows and their clusters, in random order unless `grouped` by cluster."""
        labels = rng.choice(self.k, n, p=self.weights)
        if self.model.background:
            labels[rng.random(n) < self.parameters.noise] = NOISE
        if grouped:
            labels.sort()
        return self.model.draw(self.parameters, labels, rng), labels


def log(probabilities: FloatArray) -> FloatArray:
    """The logarithm, which is -inf at 0 without a warning."""
    if probabilities.all():
        return np.log(probabilities)
    with np.errstate(divide="ignore"):
        return np.log(probabilities)
