"""`sample`: checks what is given, and puts the drawn rows in the container that was asked for."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from daskgmm._engine.blocks import LARGEST
from daskgmm._engine.kinds import is_lazy_array
from daskgmm._engine.lazy import generate, generate_frame, look_up
from daskgmm._engine.outputs import Classes
from daskgmm._engine.schema import Schema
from daskgmm._estimators.questions import feature_index
from daskgmm._families.mixture import Mixture, log
from daskgmm._questions.drawing import ClassSampler, MixtureSampler
from daskgmm._summaries.decimal_grids import on_grid
from daskgmm._types import FLOAT, Data, FloatArray, IntArray

_CLASS = "class"  # as in the classifier's summary


@dataclass(frozen=True)
class Labels:
    """What a classifier was fitted to predict."""

    name: Hashable
    classes: Classes

    def series(self, positions: IntArray) -> pd.Series:
        known = pd.Series(self.classes.values).astype(self.classes.dtype)
        return known.take(positions).reset_index(drop=True).rename(self.key)

    @property
    def key(self) -> Hashable:
        return _CLASS if self.name is None else self.name

    def position(self, label: Any) -> int:
        known = pd.Series(self.classes.values).tolist()
        if not isinstance(label, Hashable) or label is pd.NA or label not in known:
            raise ValueError(f"given has the class {label!r}, but the classes are {known[:20]}.")
        return known.index(label)


@dataclass(frozen=True)
class Sampling:
    sampler: MixtureSampler | ClassSampler
    schema: Schema
    given: FloatArray | None
    seed: int
    labels: Labels | None = None  # of a classifier

    @classmethod
    def of_classes(
        cls,
        mixtures: Sequence[Mixture],
        priors: FloatArray,
        labels: Labels,
        schema: Schema,
        given: Mapping[Hashable, Any],
        seed: int,
    ) -> Sampling:
        keys = [key for key in dict.fromkeys([labels.key, _CLASS]) if key not in schema.labels()]
        for key in filter(given.__contains__, keys):
            priors = np.where(np.arange(len(priors)) == labels.position(given[key]), 1.0, 0.0)
        row = given_row({name: given[name] for name in given if name not in keys}, schema, keys)
        classes = [MixtureSampler(mixture, row) for mixture in mixtures]
        return cls(ClassSampler.given(classes, log(priors)), schema, row, seed, labels)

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

    def _arrays(self, grouped: bool, index: int, n: int) -> tuple[FloatArray, IntArray]:
        return self.sampler.draw(n, np.random.default_rng((self.seed, index)), grouped)

    def _frame(self, grouped: bool, index: int, n: int) -> tuple[pd.DataFrame, pd.Series]:
        values, labels = self._arrays(grouped, index, n)
        columns = {
            name: self._column(i, values[:, i]) for i, name in enumerate(self.schema.labels())
        }
        series = self.labels.series(labels) if self.labels else pd.Series(labels, name="cluster")
        return pd.DataFrame(columns, copy=False), series

    def _column(self, i: int, values: FloatArray) -> pd.Series:
        """As the fitted column: on its grid and of its type. What was given stays as it is."""
        schema = self.schema
        dtype = FLOAT if schema.dtypes is None else schema.dtypes[i]
        if self.given is None or np.isnan(self.given[i]):
            if schema.grids is not None:
                values = on_grid(values, schema.grids[:, i])
        elif dtype.kind != "f" and _held(self.given[i : i + 1], dtype)[0] != self.given[i]:
            raise ValueError(
                f"given has {self.given[i]} for {schema.labels()[i]!r}, which its type, {dtype}, "
                "cannot hold. Give a value that it can, or use as_frame=False."
            )
        return pd.Series(_held(values, dtype), copy=False).astype(dtype)


def _held(values: FloatArray, dtype: Any) -> np.ndarray:
    """The nearest values that a type can hold."""
    if dtype.kind == "b":
        return values > 0.5
    if dtype.kind == "f":
        return values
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


def given_row(
    given: Mapping[Hashable, Any], schema: Schema, also: Sequence[Hashable] = ()
) -> FloatArray | None:
    """(d,), with NaN for what is to be drawn."""
    if not given:
        return None
    row = np.full(len(schema.positions), np.nan)
    for name, value in given.items():
        index = feature_index(schema, name, "given", also)
        if not (isinstance(value, Real | np.bool_) and abs(float(value)) < LARGEST):
            raise ValueError(
                f"given has {value!r} for {name!r}, which needs one finite number. To have a "
                "column drawn, leave it out."
            )
        row[index] = value
    return row
