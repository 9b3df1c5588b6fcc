"""What the three mixture estimators share: how they are fitted, and what they can then do."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import DensityMixin
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from daskgmm._engine import outputs
from daskgmm._engine.blocks import Decoder
from daskgmm._engine.filling import fill_holes
from daskgmm._engine.lazy import generate
from daskgmm._engine.outputs import Output
from daskgmm._engine.schema import Schema
from daskgmm._engine.table import Table
from daskgmm._estimator import COUNT, Estimator, warn
from daskgmm._fit.automatic import Automatic
from daskgmm._fit.loop import Race, run_races
from daskgmm._fit.sketchpad import Sketchpad
from daskgmm._fit.start import Classic, Start
from daskgmm._fit.subject import Subject, survey, with_distinct_rows
from daskgmm._model.covariance import Structure
from daskgmm._model.density import Density, Mixture
from daskgmm._model.queries import Sums
from daskgmm._model.survey import SAMPLE_ROWS, Columns
from daskgmm._types import FLOAT, INTEGER, Data, FloatArray, IntArray, Rows

MAX_VALUES = 250_000_000  # k·d² for full covariances, d² for tied, k·d for the others


class MixtureEstimator(DensityMixin, Estimator):
    """One mixture density. Fitting is `_race` and `_adopt`, so that many can share scans."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **Estimator._parameter_constraints,
        "tol": [Interval(Real, 0, None, closed="left")],
        "reg_covar": [Interval(Real, 0, None, closed="left"), StrOptions({"auto"})],
        "n_init": [COUNT],
        "init_params": [StrOptions({"auto", "kmeans", "k-means++", "random", "random_from_data"})],
        "accelerate": ["boolean"],
    }
    _counts_weights = False  # whether the result depends on the weights' scale

    n_components: Any
    covariance_type: Any
    tol: float
    reg_covar: float | str
    max_iter: int
    n_init: int
    init_params: str
    accelerate: bool

    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Fit the mixture in a few scans. If this fails, the estimator stays as it was.

        Args:
            X: A Dask or pandas frame, or a Dask or NumPy array.
            y: Ignored. A column that it names is no feature.
            sample_weight: How often each row counts: values, or the name of a column of X.
        """
        with self._draft() as draft, draft._fitting(X, sample_weight, unused=y) as table:
            seed = self._seed()
            subjects = [survey(table, seed, self._sample_rows())[None]]
            self._check_weights(subjects)
            (subject,) = with_distinct_rows(table, subjects, [self._most_components()])
            warn_of_constants(subject.names, subject.columns)
            fit_together(table, [draft], [subject], seed)
        return self

    def fit_predict(self, X: Data, y: Data = None, sample_weight: Data = None) -> Data:
        """Fit, then `predict` the same rows."""
        return self.fit(X, y, sample_weight).predict(X)

    def predict(self, X: Data) -> Data:
        """Each row's likeliest component. A skipped row has -1 in an array, <NA> in a Series."""
        X, decoder = self._reading(X)
        output = Output({"cluster": INTEGER}, partial(_labels, self._density()))
        return outputs.predict(X, decoder, output, skipped=-1)

    def predict_proba(self, X: Data) -> Data:
        """The probability of each component, for each row."""
        X, decoder = self._reading(X)
        density = self._density()
        columns = {f"cluster_proba_{j}": FLOAT for j in range(len(density.means))}
        return outputs.predict_matrix(X, decoder, Output(columns, partial(_proba, density)))

    def score_samples(self, X: Data) -> Data:
        """Each row's log density."""
        X, decoder = self._reading(X)
        output = Output({"log_density": FLOAT}, partial(_log_density, self._density()))
        return outputs.predict(X, decoder, output)

    def score(self, X: Data, y: Data = None, sample_weight: Data = None) -> float:
        """The mean log density, in one scan."""
        log_likelihood, _, weight = self._totals(X, sample_weight)
        return log_likelihood / weight

    def impute(self, X: Data) -> Data:
        """X with each missing feature replaced by its mean given the row's other features.

        It is lazy for Dask input, works whatever `missing` is, and changes no other cell. A
        column that can hold holes but not fractions, such as Int64, becomes Float64.
        """
        X, decoder = self._reading(X)
        return fill_holes(X, Decoder(decoder.schema, "marginalize"), self._density().impute)

    def sample(self, n_samples: int = 1, chunks: Any = None) -> tuple[Data, Data]:
        """Draw rows of the features, in the order of `means_`, and their components.

        Args:
            n_samples: How many.
            chunks: Rows a chunk, for lazy Dask arrays in random order. Without it the result is
                NumPy, grouped by component as in scikit-learn.
        """
        check_is_fitted(self)
        if not isinstance(n_samples, Integral) or n_samples < 1:
            raise ValueError(f"n_samples must be a whole number of at least 1, not {n_samples!r}.")
        draw = partial(_draw, self._mixture(), self._seed(), chunks is None)
        if chunks is None:
            return draw(0, n_samples)
        return generate(draw, n_samples, self.n_features_in_, chunks)

    def summary(self) -> pd.DataFrame:
        """One row a component: `weight`, `rows`, and `<name>_mean` and `<name>_sd` by feature."""
        check_is_fitted(self)
        mixture = self._mixture()
        table = {"weight": mixture.weights, "rows": mixture.weights * self._fitted().weight_seen_}
        for i, name in enumerate(self._schema.labels()):
            table[f"{name}_mean"] = mixture.means[:, i]
            table[f"{name}_sd"] = np.sqrt(mixture.variances[:, i])
        return pd.DataFrame(table).rename_axis("component")

    def _race(self, subject: Subject, seed: int) -> Race:
        """The runs that fit this estimator to a subject."""
        raise NotImplementedError

    def _adopt(self, race: Race) -> None:
        """Take the fitted attributes from finished runs, and warn of what is amiss."""
        raise NotImplementedError

    def _grid(self) -> list[tuple[int, Structure]]:
        """The sizes and covariance types that a fit tries."""
        raise NotImplementedError

    def _fitted(self) -> Any:
        """The estimator that holds the parameters."""
        return self

    def _mixture(self) -> Mixture:
        return self._fitted()._mixture()

    def _density(self) -> Density:
        return self._fitted()._density()

    def _occupied(self) -> IntArray:
        """The components, without those that the fit has emptied."""
        return np.arange(len(self._mixture().means))

    def _sample_rows(self) -> int:
        return SAMPLE_ROWS

    def _most_components(self) -> int:
        return max(k for k, _ in self._grid())

    def _limit_components(self, most: int) -> bool:
        """Use at most this many, and say whether that is fewer than were asked for."""
        lacking, self.n_components = self.n_components > most, min(self.n_components, most)
        return lacking

    def _pads(self, subject: Subject, seed: int) -> list[Sketchpad]:
        """One for each restart."""
        return [Sketchpad(subject, seed + i, self._most_components()) for i in range(self.n_init)]

    def _start(self, k: int) -> Start:
        return Automatic(k) if self.init_params == "auto" else Classic(k, self.init_params)

    def _check_size(self, d: int) -> None:
        check_size(self._least_values(d))

    def _least_values(self, d: int) -> int:
        return min(structure.n_values(k, d) for k, structure in self._grid())

    def _check_weights(self, subjects: Sequence[Subject]) -> None:
        mean = sum(each.weight for each in subjects) / sum(each.n_rows for each in subjects)
        if self._counts_weights and mean < 1 - 1e-9:
            raise ValueError(
                f"{type(self).__name__} counts weights as rows, but the nonzero values of "
                f"sample_weight average {mean:.3g}. Rescale them to average at least 1."
            )

    def _output(self, schema: Schema) -> Output:
        density = self._density()
        names = [f"cluster_proba_{j}" for j in range(len(density.means))]
        kinds = {"cluster": INTEGER, **dict.fromkeys(names, FLOAT), "log_density": FLOAT}
        columns: dict[Hashable, Any] = {self.prefix + name: kind for name, kind in kinds.items()}
        return Output(columns, partial(_everything, density))

    def _totals(self, X: Data, sample_weight: Data) -> list[float]:
        """Σ w log p, -Σ w log max r and Σ w."""
        with self._scanning(X, sample_weight) as table:
            totals = table.scan(Sums(partial(_sums, self._density()), 3))
        check_scored(totals[2])
        return totals.tolist()


def fit_together(
    table: Table, estimators: Sequence[MixtureEstimator], subjects: Sequence[Subject], seed: int
) -> None:
    """Fit each estimator to its subject, all in the same scans."""
    races = [each._race(subject, seed) for each, subject in zip(estimators, subjects, strict=True)]
    run_races(table, races)
    for estimator, race in zip(estimators, races, strict=True):
        estimator.n_passes_ = table.n_passes
        estimator._adopt(race)


def check_size(n_values: int) -> None:
    if n_values > MAX_VALUES:
        raise ValueError(
            f"The model is too large for memory: it has {n_values:,} values (n_components × "
            f"features² for full covariances), and the limit is {MAX_VALUES:,}. Use fewer "
            'components or features, or covariance_type="diag".'
        )


def check_scored(weight: float) -> None:
    if not weight:
        raise ValueError("X has no rows to score: it is empty, all skipped, or all of weight zero.")


def warn_of_constants(features: Sequence[Hashable], columns: Columns) -> None:
    if names := [features[i] for i in np.flatnonzero(columns.constant).tolist()]:
        warn(
            f"Column {', '.join(map(repr, names[:20]))} is constant, so it tells no components "
            "apart. Leave it out with `columns=`."
        )


def _labels(density: Density, rows: Rows) -> list[np.ndarray]:
    return [density.evaluate(rows, scores=True).labels]


def _proba(density: Density, rows: Rows) -> list[np.ndarray]:
    return [density.evaluate(rows, proba=True).proba]


def _log_density(density: Density, rows: Rows) -> list[np.ndarray]:
    return [density.log_density(rows)]


def _everything(density: Density, rows: Rows) -> list[np.ndarray]:
    swept = density.evaluate(rows, proba=True)
    return [swept.labels, swept.proba, swept.log_density]


def _sums(density: Density, _: Hashable, rows: Rows) -> list[float]:
    swept = density.evaluate(rows)
    return [swept.log_likelihood, swept.doubt, rows.explicit_weights().sum()]


def _draw(
    mixture: Mixture, seed: int, grouped: bool, index: int, n: int
) -> tuple[FloatArray, np.ndarray]:
    rng = np.random.default_rng((seed, index))
    labels = rng.choice(len(mixture.sizes), n, p=mixture.weights)
    labels = np.sort(labels) if grouped else labels
    return mixture.draw(labels, rng), labels
