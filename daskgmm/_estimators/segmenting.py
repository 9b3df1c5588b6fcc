"""What every estimator that puts rows into numbered clusters can do once it is fitted."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from daskgmm._clustering.alignment import Side, align
from daskgmm._clustering.segments import Segments
from daskgmm._engine.input.carrying import Carrier, chosen_columns
from daskgmm._engine.input.schema import Schema
from daskgmm._engine.input.source import beside
from daskgmm._engine.output import outputs
from daskgmm._engine.output.outputs import Output
from daskgmm._engine.scan.table import open_table
from daskgmm._estimators.base import Estimator
from daskgmm._estimators.profiling import profile_table
from daskgmm._model.density import Density
from daskgmm._model.mixture import Mixture
from daskgmm._summaries.profiles import Profiles
from daskgmm._summaries.queries import SumQuery, check_scored
from daskgmm._types import FLOAT, INTEGER, Data, IntArray, Rows


class SegmentingEstimator(Estimator):
    """The base of estimators that assign rows to clusters, each of one or more components."""

    def fit_predict(self, X: Data, y: Data = None, sample_weight: Data = None) -> Data:
        """Fit, then `predict` the same rows."""
        return self.fit(X, y, sample_weight).predict(X)

    def predict(self, X: Data) -> Data:
        """Each row's likeliest cluster, or -1 for noise.

        A skipped row has -1 in an array too, and <NA> in a Series.
        """
        X, decoder = self._match_features(X)
        output = Output({"cluster": INTEGER}, partial(_labels, self._segments()))
        return outputs.predict(X, decoder, output, skipped=-1)

    def predict_proba(self, X: Data) -> Data:
        """The probability of each cluster, for each row. With noise, that comes last."""
        X, decoder = self._match_features(X)
        segments = self._segments()
        columns = dict.fromkeys(segments.proba_names, FLOAT)
        output = Output(columns, partial(_proba, segments), len(segments.clusters))
        return outputs.predict_matrix(X, decoder, output)

    def score_samples(self, X: Data) -> Data:
        """Each row's log density."""
        X, decoder = self._match_features(X)
        output = Output({"log_density": FLOAT}, partial(_log_density, self._density()))
        return outputs.predict(X, decoder, output)

    def score(self, X: Data, y: Data = None, sample_weight: Data = None) -> float:
        """The mean log density, in one scan."""
        log_likelihood, _, weight = self._totals(X, sample_weight)
        return log_likelihood / weight

    def profile(self, X: Data, columns: Any = None, sample_weight: Data = None) -> pd.DataFrame:
        """Each cluster beside all rows, over any columns of X, in one scan.

        A row counts for the cluster that `predict` gives it. Skipped rows count nowhere.

        Args:
            X: The rows, with the fitted features.
            columns: Which to describe, fitted or not, and of any type. None is all.
            sample_weight: How often each row counts: values, or the name of a column of X.

        Returns:
            A pandas frame, with a line for each `cluster` (-1: noise) and `column`. It has the
            cluster's size as `weight` and `rows`, and the share of it that is `missing` there.
            Numbers and times have a `median` and a `mean`. Other columns have a line for each
            common `level`, with its `share`. Those of all rows begin with `overall_`. `standout`
            goes from -1 (lower or rarer than in all rows) to 1 (higher or commoner).
        """
        X, decoder = self._match_features(X)
        weights, segments = beside(X, sample_weight, "sample_weight"), self._segments()
        carried = chosen_columns(X, columns, decoder.schema, weights)
        coded = {decoder.schema.positions[i] for i in self._encoding.categories}
        categorical = [i for i, position in enumerate(carried.positions) if position in coded]
        query = Profiles(segments.labels, segments.k, carried.labels(), categorical)
        with open_table(X, Carrier.of(decoder, carried), weights) as table:
            found = table.scan(query)
        check_scored(len(found))
        return profile_table(query, found)

    def align_to(self, previous: SegmentingEstimator) -> pd.DataFrame:
        """Renumber the clusters in place, so that they keep the numbers of an earlier model's.

        It reads no data. The numbers still run from 0 without gaps, so a cluster whose earlier
        number is now too high gets a free one.

        Args:
            previous: A fitted mixture, search or clusterer. Features are matched by name, and
                those that only one model has are ignored.

        Returns:
            A pandas frame with a line for each cluster of either model. It has the `cluster`'s
            number now and its `previous` one, and a `status`: "matched", "moved", "appeared" or
            "vanished". `weight` and `previous_weight` are its shares of the rows. `overlap` is the
            share of its rows on which the two models agree. `shift` is the largest change in a
            numeric feature's mean, in the earlier cluster's standard deviations. A cluster has
            "moved" if its overlap is below 0.8 or its shift above 0.5.
        """
        if not isinstance(previous, SegmentingEstimator):
            kind = type(previous)
            raise TypeError(
                "align_to takes a fitted daskgmm mixture, search or clusterer, not "
                f"{kind.__module__}.{kind.__name__}. Open a saved model with daskgmm.load, or "
                "convert one of scikit-learn's with from_sklearn."
            )
        numbers, report = align(self._side(), previous._side())
        self._renumber(numbers)
        return report

    @abstractmethod
    def _mixture(self) -> Mixture:
        """The mixture that the public attributes describe."""

    @abstractmethod
    def _renumber(self, numbers: IntArray) -> None:
        """Give each cluster j the number `numbers[j]`."""

    def _density(self) -> Density:
        return self._mixture().density

    def _segments(self) -> Segments:
        return Segments.of_components(self._density())

    def _occupied(self) -> IntArray:
        """The clusters, without those that the fit has emptied."""
        return np.arange(self._segments().k)

    def _side(self) -> Side:
        check_is_fitted(self)
        return Side(self._mixture(), self._segments(), self._encoding, self._occupied())

    def _output(self, schema: Schema) -> Output:
        segments = self._segments()
        proba = dict.fromkeys(segments.proba_names, FLOAT)
        kinds = {"cluster": INTEGER, **proba, "log_density": FLOAT}
        columns = {f"{self.prefix}{name}": kind for name, kind in kinds.items()}
        return Output(columns, partial(_everything, segments), len(segments.clusters))

    def _totals(self, X: Data, sample_weight: Data) -> list[float]:
        """Σ w log p, -Σ w log max r and Σ w."""
        with self._open_for_scan(X, sample_weight) as table:
            totals = table.scan(SumQuery(partial(_sums, self._density()), 3))
        check_scored(totals[2])
        return totals.tolist()


def _labels(segments: Segments, rows: Rows) -> list[np.ndarray]:
    return [segments.labels(rows)]


def _proba(segments: Segments, rows: Rows) -> list[np.ndarray]:
    return _everything(segments, rows)[1:-1]


def _log_density(density: Density, rows: Rows) -> list[np.ndarray]:
    return [density.log_density(rows)]


def _everything(segments: Segments, rows: Rows) -> list[np.ndarray]:
    found = segments.evaluate(rows)
    noise = [] if found.noise is None else [found.noise]
    return [found.labels, found.proba, *noise, found.log_density]


def _sums(density: Density, _: Hashable, rows: Rows) -> list[float]:
    posterior = density.evaluate(rows)
    return [posterior.log_likelihood, posterior.entropy, rows.explicit_weights().sum()]
