"""Draws random rows, and random values for missing cells, directly and with no rejection."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, softmax

from daskgmm._encoding.encoding import Encoding
from daskgmm._model.density import Density
from daskgmm._model.mixture import Mixture
from daskgmm._questions.chunks import chunks
from daskgmm._questions.explaining import Explainer
from daskgmm._types import NOISE, FloatArray, IntArray, Rows


@dataclass(frozen=True)
class MixtureSampler:
    mixture: Mixture
    given: FloatArray | None = None  # (d,), with NaN for what is to be drawn
    flags: FloatArray | None = None  # as `find_flags` gives them, if they are to take their levels

    @property
    def log_evidence(self) -> float:
        """The log density of what is given."""
        if self.given is None:
            return 0.0
        return float(self.mixture.density.log_density(Rows(self.given[None], None, True))[0])

    def draw(self, n: int, rng: np.random.Generator, grouped: bool) -> tuple[FloatArray, IntArray]:
        """Rows and their components, in random order unless `grouped` by component."""
        density = self.mixture.density
        if self.given is None:
            values, labels = self.mixture.draw(n, rng, grouped)
        else:
            labels = _draw_labels(density, self.given[None], rng.random(n))
            if grouped:
                labels.sort()
            values = _completed(density, np.tile(self.given, (n, 1)), labels, rng)
        given = np.full(values.shape[1], np.nan) if self.given is None else self.given
        return _with_flags(density, self.flags, given[None], values, labels), labels


@dataclass(frozen=True)
class ClassSampler:
    classes: Sequence[MixtureSampler]
    log_priors: FloatArray
    d: int  # the model's columns

    @classmethod
    def given(
        cls, classes: Sequence[MixtureSampler], log_priors: FloatArray, d: int
    ) -> ClassSampler:
        """By Bayes' rule, the given values change how often each class is drawn."""
        evidence = np.array([each.log_evidence for each in classes])
        return cls(classes, log_priors + evidence, d)

    def draw(self, n: int, rng: np.random.Generator, grouped: bool) -> tuple[FloatArray, IntArray]:
        """Rows and the positions of their classes."""
        labels = rng.choice(len(self.classes), n, p=softmax(self.log_priors))
        if grouped:
            labels.sort()
        values = np.empty((n, self.d))
        for label, rows in _groups(labels):
            values[rows] = self.classes[label].draw(len(rows), rng, grouped=False)[0]
        return values, labels


def missing_means(density: Density, encoding: Encoding, rows: Rows, _: Sequence[int]) -> FloatArray:
    """The rows' features, with a mean or the likeliest level in each missing cell."""
    if encoding.is_plain:
        return density.impute(rows)
    features = encoding.decode(rows.values)
    incomplete = np.isnan(features).any(axis=1)
    features[incomplete] = Explainer(encoding, [density]).expectations(rows[incomplete])
    return features


def draw_missing(
    density: Density,
    encoding: Encoding,
    flags: FloatArray | None,
    seed: int,
    rows: Rows,
    block: Sequence[int],
) -> FloatArray:
    """The rows' features, with each row's missing cells drawn together.

    `block` gives each block of rows its own random numbers.
    """
    rng, values = np.random.default_rng((seed, *block)), np.array(rows.values, float)
    incomplete = np.flatnonzero(np.isnan(values).any(axis=1))
    for part in chunks(len(incomplete), len(density.offsets), 1):
        own = values[incomplete[part]]
        labels = _draw_labels(density, own, rng.random(len(own)))
        drawn = _completed(density, own, labels, rng)
        values[incomplete[part]] = _with_flags(density, flags, own, drawn, labels)
    return encoding.decode(values)


def _draw_labels(density: Density, values: FloatArray, uniform: FloatArray) -> IntArray:
    """One for each uniform number, given its row of values, or the only row."""
    found = density.evaluate(Rows(values, None, True), proba=True)
    proba, labels = found.proba.T, np.arange(len(density.offsets))
    if found.noise is not None:
        proba, labels = np.vstack([proba, found.noise]), np.append(labels, NOISE)
    cumulative = proba.cumsum(axis=0)
    places = np.zeros(len(uniform), np.int64)
    for bound in cumulative[:-1] / cumulative[-1]:
        places += bound <= uniform
    return labels[places]


def _completed(
    density: Density, values: FloatArray, labels: IntArray, rng: np.random.Generator
) -> FloatArray:
    """Matheron's rule: for a free draw y, y_M + E[x_M | x_O] - E[x_M | y_O] is one given x_O."""
    missing, drawn = np.isnan(values), density.model.draw(density.parameters, labels, rng)
    d = density.model.n_numeric
    for label, members in _groups(labels):
        if label == NOISE or not d:  # its columns are independent, as coded ones are
            continue
        own = _numeric_cluster(density, label)
        centre = own.means
        gaps = Rows(centre + (values[members, :d] - drawn[members, :d]), None, True)
        drawn[members, :d] += own.density.impute(gaps) - centre
    return np.where(missing, drawn, values)


def _with_flags(
    density: Density,
    flags: FloatArray | None,
    given: FloatArray,
    drawn: FloatArray,
    labels: IntArray,
) -> FloatArray:
    """Moves each drawn flag to one of the two levels around its mean, by its rank among such draws.

    The prior makes their Gaussians so wide that rounding would turn a flag on 1% of rows into 16%.
    `given` has the rows before the draw, or one for all.
    """
    if flags is None or not flags.any():
        return drawn
    d, columns = flags.shape[1], np.flatnonzero(flags[2])
    low, high, step = flags[:, columns]
    for label, members in _groups(labels):
        known, cells = given[members if len(given) > 1 else [0], :d], np.ix_(members, columns)
        if label == NOISE:
            levels = np.rint((drawn[cells] - low) / step)
        else:
            own = _numeric_cluster(density, label).density.condition(known)
            means, sds = own.means[0, columns].T, own.sds[0, columns].T
            levels = np.floor((means - low) / step + ndtr((drawn[cells] - means) / sds))
        missing = np.isnan(known[:, columns])
        drawn[cells] = np.where(missing, (low + levels * step).clip(low, high), drawn[cells])
    return drawn


def _numeric_cluster(density: Density, label: int) -> Mixture:
    """One cluster, on the numeric columns alone."""
    return Mixture(density.model, np.ones(1), density.parameters[np.array([label])]).numeric_part


def _groups(labels: IntArray) -> list[tuple[int, IntArray]]:
    """Each label that occurs, and its rows."""
    order = np.argsort(labels, kind="stable")
    found, starts = np.unique(labels[order], return_index=True)
    return list(zip(found.tolist(), np.split(order, starts)[1:], strict=True))
