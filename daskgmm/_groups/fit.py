"""From a table with keys to one mixture for each group, in a few scans.

The rows of each group are brought together once, on the driver or by a shuffle, and EM then needs
no further scans. A large group is fitted to a sample of its rows, and ends with a step on them all.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd

from daskgmm._encoding.encoding import Encoding
from daskgmm._encoding.keys import GroupLabels
from daskgmm._engine.errors import plain_errors
from daskgmm._engine.input.keyed import KeyedRows
from daskgmm._engine.input.schema import Schema
from daskgmm._engine.scan.memory import free_memory
from daskgmm._engine.scan.table import Table
from daskgmm._groups.em import Fitter, GroupFits, Pooled
from daskgmm._groups.mixtures import Room
from daskgmm._groups.model import GroupModels
from daskgmm._groups.pooling import SAMPLE_ROWS, choose_prior
from daskgmm._groups.rows import GroupedRows
from daskgmm._groups.scans import CountGroups, Gather, SumStatistics, Thinning, check_count, rows_of
from daskgmm._groups.thresholds import Calibration, HeldOutScores
from daskgmm._types import FloatArray, IntArray, Mapper

# The most rows of one group that are brought together.
MOST_ROWS = 2**17
# Lazy rows go to the driver if they have no more values than this, and are shuffled otherwise.
MOST_GATHERED = 2**23
# The values in one part of a shuffle.
_PART_VALUES = 2**22
# The values of the rows and mixtures in one batch of groups. More would leave the cache, and fewer
# would cost more calls.
_BATCH_VALUES = 2**20
# How many times its own size the rows take, while they are gathered and sorted.
_COPIES_OF_ROWS = 6
# How many times its own size a group's mixture takes, while a fit collects and saves them.
_COPIES_OF_A_MIXTURE = 6
# What a group's labels and counts take, in floats.
_VALUES_A_GROUP = 16
# In the sample that chooses the prior, a group may keep this many rows, however many others it has.
_SAMPLED_ROWS_A_GROUP = 1024


@dataclass(frozen=True)
class Census:
    """What the first scan found."""

    labels: GroupLabels
    n_rows: IntArray  # (G,)
    row_weight: float  # the weight that counts as one row: 1, unless the weights are shares

    @classmethod
    def take(cls, table: Table, by: Schema, values_a_mixture: int) -> Census:
        """Scan a table that has a `TallyDecoder`."""
        tally = table.scan(CountGroups(_most_groups(values_a_mixture)))
        if not len(tally.keys):
            raise ValueError(
                f"No row of X has a key in {by.labels()}: X is empty, every key is missing, or "
                "every sample_weight is zero. Check filters, `by` and the weights."
            )
        with plain_errors():
            labels, n_rows = tally.ascending(by.labels())
        return cls(labels, n_rows, min(tally.weight / n_rows.sum(), 1.0))


def _most_groups(values_a_mixture: int) -> int:
    """How many groups the free memory holds. A mixture keeps its covariances in two forms."""
    return free_memory() // (8 * _COPIES_OF_A_MIXTURE * (2 * values_a_mixture + _VALUES_A_GROUP))


def fit_groups(
    table: Table,
    census: Census,
    fitter: Fitter,
    seed: int,
    *,
    in_memory: bool,
    chooses_prior: bool,
    calibration: Calibration | None,
) -> tuple[Fitter, GroupModels]:
    """The fitter that was chosen, and the models. A calibration gives each group a threshold."""
    keys, width = census.labels.keys, len(table.encoding.column_names)
    blank = fitter.blank(1).mixtures
    check_count(
        len(keys), _most_groups(blank.means.size + blank.covariances.size + blank.proba.size)
    )
    large = census.n_rows > MOST_ROWS
    thinning = Thinning(keys[large], MOST_ROWS / census.n_rows[large], True, seed)
    n_values = int(census.n_rows.clip(max=MOST_ROWS).sum()) * width
    gathered = None
    if n_values <= MOST_GATHERED or (in_memory and 8 * _COPIES_OF_ROWS * n_values < free_memory()):
        gathered = _gathered(table, thinning)
    if chooses_prior:
        assert isinstance(fitter, Pooled)
        fitter = _with_best_prior(table, census, fitter, seed, gathered)

    work = _Work(fitter, table.encoding, thinning, census.row_weight, calibration)
    if gathered is None:
        n_parts = math.ceil(n_values / _PART_VALUES)
        batches = [b for part in table.map_shuffled(thinning, work, n_parts) for b in part]
    else:
        batches = work.on(gathered, keys, table.mapper)
    # The last place keeps the model of all rows.
    everything = fitter.blank(len(keys) + 1)
    fits, (sizes, lower_bounds) = everything[:-1], np.zeros((2, len(keys)))
    places = [census.labels.find(batch.keys) for batch in batches]
    for batch, own in zip(batches, places, strict=True):
        if (own == len(keys)).any():
            raise ValueError(
                "The keys of X changed between two passes. Is there an unseeded random step "
                "upstream, or a file that was replaced? Seed the step, or use X.persist()."
            )
        fits[own], sizes[own], lower_bounds[own] = batch.fits, batch.sizes, batch.lower_bounds

    if large.any():
        query = SumStatistics(
            keys[large], fits.mixtures[large], fitter.e_step, table.encoding, census.row_weight
        )
        statistics, fitted = table.scan(query), ~fits.failed[large]
        sizes[large], stepped = statistics.weight.sum(axis=1), large & ~fits.failed
        if fitted.any() and calibration is None:  # a detector has left its outliers out
            fits.mixtures[stepped] = fitter.step(fits[stepped], statistics[fitted])
    offsets = None
    if calibration is not None:
        held_out = [batch.held_out for batch in batches if batch.held_out]
        offsets = calibration.offsets(fits.mixtures, sizes, census.n_rows, places, held_out)
        offsets = np.append(offsets, np.nan)  # the detector knows that of the model of all rows
    used, chosen = np.unique(everything.candidates, return_inverse=True)
    m_steps = [fitter.m_steps[index] for index in used]
    return fitter, GroupModels(
        census.labels,
        table.encoding,
        [{"n_components": each.k} | each.model.settings for each in m_steps],
        everything.mixtures.cut(Room.for_all(each.room for each in m_steps)),
        chosen,
        offsets,
        sizes * census.row_weight,
        fits.outcomes,
        fits.n_iter,
        lower_bounds,
    )


@dataclass(frozen=True)
class _Batch:
    """The results for some groups."""

    keys: IntArray
    fits: GroupFits
    sizes: FloatArray
    lower_bounds: FloatArray
    held_out: HeldOutScores | None


@dataclass(frozen=True)
class _Work:
    """Fits the groups whose rows have been brought together. This runs in tasks."""

    fitter: Fitter
    encoding: Encoding
    thinning: Thinning
    row_weight: float
    calibration: Calibration | None

    def __call__(self, rows: KeyedRows) -> list[_Batch]:
        return self.on(rows, pd.unique(rows.keys), map) if len(rows) else []

    def on(self, keyed: KeyedRows, keys: IntArray, mapper: Mapper) -> list[_Batch]:
        rows = rows_of(keyed, keys, self.encoding, self.row_weight)
        if len(thinned := self.thinning.keys):
            rates = np.append(self.thinning.rates, 1.0)[pd.Index(thinned).get_indexer(keys)]
            rows = replace(rows, weights=rows.weights / rates[rows.groups])
        blank = self.fitter.blank(1).mixtures
        values = rows.bounds * keyed.values.shape[1]
        values += np.arange(len(values)) * (blank.covariances.size + blank.proba.size)
        # Batches of equal size keep all threads busy to the end.
        n_batches = math.ceil(values[-1] / _BATCH_VALUES)
        firsts = np.flatnonzero(np.diff(values[:-1] * n_batches // values[-1], prepend=-1))
        return list(mapper(partial(self._batch, rows, keys), pairwise([*firsts, len(keys)])))

    def _batch(self, rows: GroupedRows, keys: IntArray, bounds: tuple[int, int]) -> _Batch:
        rows, keys = rows.between(*bounds), keys[slice(*bounds)]
        sizes, held_out = rows.sizes, None
        if self.calibration is not None:
            held_out, rows = self.calibration.held_out(self.fitter, rows, keys)
        fits = self.fitter.fit(rows)
        jacobians = rows.reduce(np.add, rows.weights * rows.log_jacobian(self.encoding))
        lower_bounds = (fits.log_likelihood + jacobians) / np.where(rows.sizes > 0, rows.sizes, 1)
        return _Batch(keys, fits, sizes, lower_bounds, held_out)


def _gathered(table: Table, thinning: Thinning) -> KeyedRows:
    nothing = KeyedRows.empty(len(table.encoding.column_names))
    return KeyedRows.join([nothing, *table.scan(Gather(thinning))])


def _with_best_prior(
    table: Table, census: Census, plain: Pooled, seed: int, gathered: KeyedRows | None
) -> Pooled:
    """The sample has whole groups, which are drawn with a priority in proportion to their rows."""
    n_rows = census.n_rows
    limit = max(_SAMPLED_ROWS_A_GROUP, SAMPLE_ROWS // len(n_rows))
    priorities = n_rows / (1 - np.random.default_rng(seed).random(len(n_rows)))
    order = np.argsort(-priorities, kind="stable")
    count = int(np.searchsorted(n_rows[order].clip(max=limit).cumsum(), SAMPLE_ROWS)) + 1
    chosen, n_rows = order[:count], n_rows[order[:count]]
    at_hand = n_rows if gathered is None else n_rows.clip(max=MOST_ROWS)
    thinning = Thinning(census.labels.keys[chosen], limit / at_hand, False, seed + 1)
    keyed = _gathered(table, thinning) if gathered is None else thinning(gathered)
    sample = rows_of(keyed, thinning.keys, table.encoding, census.row_weight)
    # A chosen group stands for its own rows, or for the highest priority that was left out.
    represented = np.maximum(n_rows, priorities[order[count]] if count < len(order) else 0)
    return choose_prior(plain, sample, represented / n_rows.clip(max=limit), seed, table.mapper)
