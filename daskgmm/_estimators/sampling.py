"""`sample`: checks what is given, and puts the drawn rows in the container that was asked for."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_scalar

from daskgmm._encoding.encoding import Encoding
from daskgmm._encoding.levels import Levels, plain_labels
from daskgmm._engine.input.blocks import LARGEST
from daskgmm._engine.input.kinds import is_lazy_array
from daskgmm._engine.input.schema import Schema
from daskgmm._engine.output.lazy import generate, generate_frame, look_up
from daskgmm._engine.output.outputs import Classes
from daskgmm._estimators.questions import feature_index, levels_of
from daskgmm._model.mixture import Mixture, log
from daskgmm._questions.drawing import ClassSampler, MixtureSampler
from daskgmm._summaries.decimal_grids import on_grid, on_grid_above_zero
from daskgmm._summaries.ranges import within_range
from daskgmm._types import FLOAT, Data, FloatArray, IntArray, Rows

_CLASS = "class"  # as in the classifier's summary


@dataclass(frozen=True)
class Labels:
    """What a classifier was fitted to predict."""

    name: Hashable
    classes: Classes

    def series(self, positions: IntArray) -> pd.Series:
        return _taken(self.classes, positions).rename(self.key)

    @property
    def key(self) -> Hashable:
        return _CLASS if self.name is None else self.name

    def position(self, label: Any) -> int:
        known = pd.Series(self.classes.values).tolist()
        if not isinstance(label, Hashable) or label is pd.NA or label not in known:
            raise ValueError(f"given has the class {label!r}, but the classes are {known[:20]}.")
        return known.index(label)


@dataclass(frozen=True)
class GivenValues:
    values: Mapping[int, float]  # by feature; of a category, its level's key
    row: FloatArray | None  # of the model's columns, with NaN for what is to be drawn

    @classmethod
    def of(
        cls,
        given: Mapping[Hashable, Any],
        schema: Schema,
        encoding: Encoding,
        also: Sequence[Hashable] = (),
    ) -> GivenValues:
        """`also` has other names that the user might have meant."""
        if not given:
            return cls({}, None)
        values, row = {}, np.full(len(encoding.names), np.nan)
        for name, value in given.items():
            feature = feature_index(schema, name, "given", also)
            if levels := encoding.categories.get(feature):
                values[feature] = _key(levels, name, value)
            else:
                values[feature] = _number(name, value, feature in encoding.log_scaled)
        row[list(values)] = list(values.values())
        return cls(values, encoding.encode(Rows(row[None], None, True)).values[0])


@dataclass(frozen=True)
class Sampling:
    sampler: MixtureSampler | ClassSampler
    schema: Schema
    encoding: Encoding
    given: GivenValues
    seed: int
    labels: Labels | None = None  # of a classifier

    @classmethod
    def of_classes(
        cls,
        mixtures: Sequence[Mixture],
        priors: FloatArray,
        labels: Labels,
        schema: Schema,
        encoding: Encoding,
        given: Mapping[Hashable, Any],
        seed: int,
        as_frame: bool,
    ) -> Sampling:
        keys = [key for key in dict.fromkeys([labels.key, _CLASS]) if key not in schema.labels()]
        for key in filter(given.__contains__, keys):
            priors = np.where(np.arange(len(priors)) == labels.position(given[key]), 1.0, 0.0)
        features = {name: given[name] for name in given if name not in keys}
        known = GivenValues.of(features, schema, encoding, keys)
        flags = schema.flags if as_frame else None
        classes = [MixtureSampler(mixture, known.row, flags) for mixture in mixtures]
        sampler = ClassSampler.given(classes, log(priors), len(encoding.column_names))
        return cls(sampler, schema, encoding, known, seed, labels)

    def __call__(self, n: Any, chunks: Any, as_frame: bool) -> tuple[Data, Data]:
        if not isinstance(n, Integral) or n < 1:
            raise ValueError(f"n_samples must be a whole number of at least 1, not {n!r}.")
        draw = partial(self._frame if as_frame else self._arrays, chunks is None)
        if chunks is None:
            rows, labels = draw(0, int(n))
        else:
            lazily = generate_frame if as_frame else generate
            rows, labels = lazily(draw, int(n), len(self.schema.positions), chunks)
        if as_frame or self.labels is None:
            return rows, labels
        return rows, look_up(labels, self.labels.classes.values)

    def _features(self, grouped: bool, index: int, n: int) -> tuple[FloatArray, IntArray]:
        """A category is its level's position."""
        rows, labels = self.sampler.draw(n, np.random.default_rng((self.seed, index)), grouped)
        values = self.encoding.decode(rows)
        for feature in self.given.values.keys() & self.encoding.log_scaled.keys():
            values[:, feature] = self.given.values[feature]  # without the logarithm's rounding
        return values, labels

    def _arrays(self, grouped: bool, index: int, n: int) -> tuple[np.ndarray, IntArray]:
        """Of objects, if any level is no number."""
        values, labels = self._features(grouped, index, n)
        categories = self.encoding.categories
        all_numbers = all(levels.labels.dtype != object for levels in categories.values())
        rows = values if all_numbers else values.astype(object)
        for feature, levels in categories.items():
            rows[:, feature] = levels.labels[values[:, feature].astype(np.int64)]
        return rows, labels

    def _frame(self, grouped: bool, index: int, n: int) -> tuple[pd.DataFrame, pd.Series]:
        values, labels = self._features(grouped, index, n)
        columns = {
            name: self._column(i, values[:, i]) for i, name in enumerate(self.schema.labels())
        }
        series = self.labels.series(labels) if self.labels else pd.Series(labels, name="cluster")
        return pd.DataFrame(columns, copy=False), series

    @property
    def _given_is_in_range(self) -> bool:
        """If not, the user asks about rows unlike the fitted ones, whose ranges need not hold."""
        assert self.schema.ranges is not None
        low, high = self.schema.ranges[:2] + abs(self.schema.ranges[:2]) * [[-1e-12], [1e-12]]
        return all(
            i in self.encoding.categories
            or low[i] <= x <= high[i]
            or (x == 0 and i in self.encoding.log_scaled)
            for i, x in self.given.values.items()
        )

    def _column(self, i: int, values: FloatArray) -> pd.Series:
        """As the fitted column: on its grid and of its type. What was given stays as it is."""
        schema, given = self.schema, self.given.values.get(i)
        if levels := levels_of(schema, self.encoding, i):
            return _taken(levels, values.astype(np.int64))
        dtype = FLOAT if schema.dtypes is None else schema.dtypes[i]
        if given is None:
            if schema.ranges is not None and self._given_is_in_range:
                scale, _, step = (1, 0, 0) if schema.grids is None else schema.grids[:, i]
                step, logged = step / (scale or 1), i in self.encoding.log_scaled
                values = within_range(values, schema.ranges[:, i], step, logged)
            if schema.grids is not None:
                rounded = on_grid_above_zero if i in self.encoding.log_scaled else on_grid
                values = rounded(values, schema.grids[:, i])
        elif dtype.kind != "f" and _held(np.array([given]), dtype)[0] != given:
            raise ValueError(
                f"given has {given} for {schema.labels()[i]!r}, which its type, {dtype}, "
                "cannot hold. Give a value that it can, or use as_frame=False."
            )
        return pd.Series(_held(values, dtype), copy=False).astype(dtype)


def _taken(classes: Classes, positions: IntArray) -> pd.Series:
    return pd.Series(classes.values).astype(classes.dtype).take(positions).reset_index(drop=True)


def _key(levels: Levels, name: Hashable, value: Any) -> float:
    label = np.fromiter([value], object)
    if not is_scalar(value) or (place := _position(levels, label)) == len(levels):
        raise ValueError(
            f"given has {value!r} for {name!r}, but its levels are {levels.labels[:20].tolist()}."
        )
    return float(levels.keys[place])


def _position(levels: Levels, label: np.ndarray) -> int:
    return int(levels.find(levels.recognized_keys(plain_labels(label)))[0])


def _number(name: Hashable, value: Any, is_log_scaled: bool) -> float:
    if not (isinstance(value, Real | np.bool_) and abs(float(value)) < LARGEST):
        raise ValueError(
            f"given has {value!r} for {name!r}, which needs one finite number. To have a column "
            "drawn, leave it out."
        )
    if is_log_scaled and value < 0:
        raise ValueError(f"given has {value!r} for {name!r}, but a log feature is never negative.")
    return float(value)


def _held(values: FloatArray, dtype: Any) -> np.ndarray:
    """The nearest values that a type can hold."""
    if dtype.kind == "b":
        return values > 0.5
    if dtype.kind == "f":
        largest = np.finfo(getattr(dtype, "numpy_dtype", dtype)).max
        return values.clip(-largest, largest)
    limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
    return np.rint(values.clip(limits.min, np.nextafter(limits.max, 0))).astype(limits.dtype)


def name_of_labels(y: Data) -> Hashable:
    """That of the column or series, if it has one that can be saved."""
    name = None if is_lazy_array(y) else getattr(y, "name", y)
    return name if isinstance(name, str | int) and name != "" else None


def checked_given(given: Any) -> dict[Hashable, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping | pd.Series):
        raise TypeError(
            f'given must be a dict from column to value, such as {{"age": 40}}, not {given!r}.'
        )
    return dict(given.items())
