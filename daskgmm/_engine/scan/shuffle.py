"""Brings the rows of each key together, by Dask's own shuffle.

`dask.dataframe` is slow to import, so import this module only once a shuffle is needed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from tempfile import TemporaryDirectory
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.dataframe.shuffle import maybe_buffered_partd
from dask.task_spec import DataNode, Task, TaskRef

from daskgmm._engine.graphs import Graph, add_blocks, unique_name
from daskgmm._engine.input.blocks import Block
from daskgmm._engine.input.keyed import KeyedRows
from daskgmm._engine.scan.backend import Cluster, Local

# From a block's rows and its index to the rows that are wanted.
Choice = Callable[[KeyedRows, int], KeyedRows]

_KEY = "key"
_WEIGHT = "weight"
# A shuffle loses the order of the rows, so each carries its block's index and its own position.
_ORDER = "order"


def map_shuffled(
    source: Graph,
    blocks: Sequence[Task],
    backend: Local,
    choose: Choice,
    width: int,
    function: Callable[[KeyedRows], Any],
    n_parts: int,
) -> list[Any]:
    """`function` of each part of the chosen rows. A part has all rows of its keys, in order."""
    name, result = unique_name("keyed"), unique_name("part")
    frames: Graph = {
        (name, i): Task((name, i), _as_frame, choose, width, i, block)
        for i, block in enumerate(blocks)
    }
    # Dask plans the shuffle on stand-ins, so that it neither hashes nor copies the source's graph.
    stand_ins = {key: DataNode(key, None) for key in frames}
    divisions = (None,) * (len(frames) + 1)
    frame = dd.from_graph(
        stand_ins, _frame_of(KeyedRows.empty(width), 0), divisions, list(frames), name
    )
    method = "p2p" if isinstance(backend, Cluster) else "disk"
    graph: Graph = {}
    parts = add_blocks(frame.shuffle(_KEY, True, n_parts, shuffle_method=method), graph, True)
    results: Graph = {
        (result, i): Task((result, i), _call_on_frame, function, TaskRef(part))
        for i, part in enumerate(parts)
    }
    with TemporaryDirectory(dir=dask.config.get("temporary_directory", None)) as folder:
        _spill_to(folder, graph)
        return list(backend.run(source | graph | frames | results, list(results)))


def _spill_to(folder: str, graph: Graph) -> None:
    """Left alone, the shuffle on one machine holds 2 GB, and keeps its files until Python ends."""
    for task in graph.values():
        if isinstance(store := getattr(task, "func", None), maybe_buffered_partd):
            store.tempdir, store.buffer = folder, False


def _as_frame(choose: Choice, width: int, index: int, block: Block) -> pd.DataFrame:
    return _frame_of(choose(block.groups.get(None, KeyedRows.empty(width)), index), index)  # type: ignore[arg-type]


def _frame_of(rows: KeyedRows, index: int) -> pd.DataFrame:
    order = (index << 32) + np.arange(len(rows))
    beside = {_KEY: rows.keys, _ORDER: order, _WEIGHT: rows.explicit_weights()}
    values = {str(i): column for i, column in enumerate(rows.values.T)}
    return pd.DataFrame(beside | values, copy=False)


def _call_on_frame(function: Callable[[KeyedRows], Any], frame: pd.DataFrame) -> Any:
    frame = frame.take(np.argsort(frame[_ORDER].to_numpy(), kind="stable"))
    values = frame.drop(columns=[_KEY, _ORDER, _WEIGHT]).to_numpy()
    weights, keys = frame[_WEIGHT].to_numpy(), frame[_KEY].to_numpy()
    return function(KeyedRows(values, weights, bool(np.isnan(values).any()), keys=keys))
