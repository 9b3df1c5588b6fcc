"""A component that is not Gaussian, with only the methods that `Component` declares abstract."""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from daskgmm._components.component import ColumnMoments, Component
from daskgmm._components.statistics import DegenerateError, Statistics

_LOWEST_RATE = 1e-10  # a cluster whose rows are all 0 must still score a 1


@dataclass(frozen=True)
class Counts(Statistics):
    sums: np.ndarray  # (k, d): Σ r x
    log_factorials: np.ndarray  # (k,): Σ r log x!


class Poisson(Component):
    """Independent counts. The parameters are the (k, d) rates."""

    name = "poisson"

    def log_prob(self, rates, values):
        log_factorials = gammaln(values + 1).sum(axis=1)
        return np.log(rates) @ values.T - rates.sum(axis=1, keepdims=True) - log_factorials

    def statistics(self, values, resp, rates):
        return Counts(resp.sum(axis=1), resp @ values, resp @ gammaln(values + 1).sum(axis=1))

    def maximize(self, statistics, prior, previous):
        if statistics.weight.min() < 0 or statistics.sums.min() < 0:
            raise DegenerateError
        rates = statistics.sums / statistics.weight.clip(min=1e-300)[:, None]
        return rates.clip(min=_LOWEST_RATE)

    def expected_log_prob(self, rates, statistics):
        terms = statistics.sums * np.log(rates) - statistics.weight[:, None] * rates
        return terms.sum(axis=1) - statistics.log_factorials

    def n_parameters(self, k):
        return k * self.d

    def moments(self, rates):
        return ColumnMoments(rates, rates, rates)

    def draw(self, rates, labels, rng):
        return rng.poisson(rates[labels]).astype(float)
