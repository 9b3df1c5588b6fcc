"""Builds the table that compares each cluster's column statistics with those of all rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from daskgmm._encoding.levels import Levels
from daskgmm._engine.errors import plain_errors
from daskgmm._summaries.profiles import Profiles, Quantities, Segment, Tally
from daskgmm._types import NOISE

_LISTED_LEVELS = 5
_COLUMNS = (
    *("cluster", "weight", "rows", "column", "level"),
    *("median", "overall_median", "mean", "overall_mean", "share", "overall_share"),
    *("missing", "standout"),
)


def profile_table(query: Profiles, segments: Mapping[int, Segment]) -> pd.DataFrame:
    clusters, lines = sorted(segments, key=lambda j: (j == NOISE, j)), []
    with plain_errors():
        whole = query.join([segments[j] for j in clusters], len(clusters))
    for j in clusters:
        own = segments[j]
        size = {"cluster": j, "weight": own.weight / whole.weight, "rows": own.weight}
        for place, name in enumerate(query.names):
            tally = own.tallies.get(place)
            missing = 1.0 if tally is None else round(1 - tally.weight / own.weight, 12) + 0.0
            for line in _compared(tally, whole.tallies.get(place)):
                lines.append(size | {"column": name, "missing": missing} | line)
    table: dict[str, Any] = {name: [line.get(name, np.nan) for line in lines] for name in _COLUMNS}
    for name, cells in table.items():
        if name == "level":  # Left to itself, pandas would make floats of integer levels.
            table[name] = pd.Series([line.get(name) for line in lines], dtype=object)
        elif all(isinstance(cell, float) for cell in cells):  # This spares pandas' slow inference.
            table[name] = np.array(cells)
    return pd.DataFrame(table, copy=False)


def _compared(own: Tally | None, whole: Tally | None) -> list[dict[str, Any]]:
    """A column's lines. There is always one, if only to say how much is missing."""
    if isinstance(whole, Quantities):
        line = {"overall_median": whole.median, "overall_mean": whole.mean}
        if isinstance(own, Quantities):
            standout = own.dominance(whole)
            line |= {"median": own.median, "mean": own.mean, "standout": standout}
        return [line]
    if isinstance(own, Levels) and isinstance(whole, Levels) and not whole.is_identifier:
        return _levels(own, whole)
    return [{}]


def _levels(own: Levels, whole: Levels) -> list[dict[str, Any]]:
    """The cluster's commonest levels, and the one that it lacks most."""
    shares = np.append(own.weights, 0.0)[own.find(whole.keys)] / own.weight
    overall = whole.weights / whole.weight
    standouts = shares - overall
    listed = [i for i in np.lexsort([whole.keys, -shares])[:_LISTED_LEVELS] if shares[i]]
    lacked = np.lexsort([whole.keys, standouts])[0]
    if lacked not in listed:
        listed.append(lacked)
    return [
        {"level": level, "share": shares[i], "overall_share": overall[i], "standout": standouts[i]}
        for i, level in zip(listed, whole.labels[listed].tolist(), strict=True)
    ]
