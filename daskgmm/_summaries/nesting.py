"""Finds the categorical columns that another one determines, as a city does its region.

A model treats columns as independent within a cluster. It would count such a pair as two pieces of
evidence, and spend its clusters on the regions to explain why the two always agree.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from daskgmm._encoding.levels import Levels
from daskgmm._summaries.sample import FEWEST_ROWS
from daskgmm._types import FloatArray

_MOST_COLUMNS = 200  # every pair is tried, so among more columns than these none is


def implied_features(values: FloatArray, categories: Mapping[int, Levels]) -> tuple[int, ...]:
    """From sample rows of the features. Of two columns that determine each other, the later one."""
    features = sorted(categories, key=lambda i: -len(categories[i]))
    implied: set[int] = set()
    for place, finer in enumerate(features if len(features) <= _MOST_COLUMNS else ()):
        others = [i for i in features[place + 1 :] if i not in implied and len(categories[i]) > 1]
        if finer in implied or len(categories[finer]) < 3 or categories[finer].pooled:
            continue
        # A few rows, which must repeat some levels, rule out nearly all pairs.
        few = values[:: max(len(values) // (2 * len(categories[finer]) + FEWEST_ROWS), 1)]
        for rows in few, values:
            if not others:
                break
            # Neighbours in this order that share the finer level must share the coarser one too.
            rows = rows[np.argsort(rows[:, finer], kind="stable")][:, [finer, *others]]
            gaps = np.diff(rows, axis=0)[rows[1:, 0] == rows[:-1, 0], 1:]
            n_pairs = dict(zip(others, (gaps == 0).sum(axis=0), strict=True))
            others = [
                i
                for i, differs in zip(others, (abs(gaps) > 0).sum(axis=0), strict=True)
                if not differs
            ]
        for i in others:
            shares = categories[i].weights / categories[i].weight
            # Agreement is evidence only if unrelated columns would often have disagreed.
            if n_pairs[i] * (1 - shares @ shares) >= FEWEST_ROWS:
                implied.add(i)
    return tuple(sorted(implied))
