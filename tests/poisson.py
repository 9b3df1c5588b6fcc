"""A family that is not Gaussian, with only the methods that `Family` declares abstract."""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from daskgmm._families.family import DegenerateError, Family
from daskgmm._families.statistics import Statistics

_LOWEST_RATE = 1e-10  # a component whose rows are all 0 must still score a 1


@dataclass(frozen=True)
class Counts(Statistics):
    sums: np.ndarray  # (k, d): Σ r x
    log_factorials: np.ndarray  # (k,): Σ r log x!


class Poisson(Family):
    """Independent counts. The parameters are the (k, d) rates."""

    name = "poisson"

    def log_prob(self, rates, rows):
        log_factorials = gammaln(rows.values + 1).sum(axis=1, keepdims=True)
        return rows.values @ np.log(rates).T - rates.sum(axis=1) - log_factorials

    def statistics(self, values, resp):
        return Counts(resp.sum(axis=1), resp @ values, resp @ gammaln(values + 1).sum(axis=1))

    def maximize(self, statistics, previous):
        if statistics.weight.min() < 0 or statistics.sums.min() < 0:
            raise DegenerateError
        rates = statistics.sums / statistics.weight.clip(min=1e-300)[:, None]
        return rates.clip(min=_LOWEST_RATE)

    def expected_log_prob(self, rates, statistics):
        terms = statistics.sums * np.log(rates) - statistics.weight[:, None] * rates
        return terms.sum(axis=1) - statistics.log_factorials

    def n_parameters(self, k, d):
        return k * d

    def means(self, rates):
        return rates

    def draw(self, rates, labels, rng):
        return rng.poisson(rates[labels]).astype(float)
