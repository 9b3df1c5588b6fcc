"""The tasks of one scan: map a query over every block, and merge the results in a tree.

The tree's shape depends on the data alone, so every scheduler gives the same bits. Tasks may
share the work in any way: each returns its results by the position of their first block.
"""

from __future__ import annotations

import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol, TypeVar

from dask.task_spec import Task, TaskRef

from daskgmm._engine.backend import Home, Local, unique_name
from daskgmm._engine.blocks import Block, Digest
from daskgmm._engine.graphs import Graph
from daskgmm._engine.source import LARGEST_PIECE
from daskgmm._types import Groups

Result = TypeVar("Result")

_LARGE_RESULT = 2**20  # floats; such results merge two at a time


class Query(Protocol[Result]):
    @property
    def size(self) -> int: ...

    def map(self, groups: Groups, position: tuple[int, int]) -> Result: ...

    def merge(self, results: Sequence[Result]) -> Result: ...


@dataclass(frozen=True)
class Answer:
    result: Any
    digest: Digest
    sizes: list[tuple[int, int]]  # values and bytes of each block, in the first scan only

    def __sizeof__(self) -> int:  # by this Dask's workers spill, and merges go to the larger part
        arrays: list[pickle.PickleBuffer] = []
        rest = pickle.dumps(self, protocol=5, buffer_callback=arrays.append)
        return len(rest) + sum(array.raw().nbytes for array in arrays)


Answers = dict[int, Answer]


@dataclass(frozen=True)
class Leaf:
    """A block's place in the tree. Its sizes are 0 until the first scan has measured it."""

    index: int
    decode: Task
    n_pieces: int = 0
    n_bytes: int = 0


def fan_in(size: int, most: int = 16) -> int:
    """How many results merge at once, if each has `size` floats."""
    return 2 if size > _LARGE_RESULT else min(max(_LARGE_RESULT // (size + 1), 16), most)


def plan(
    query: Query[Any], leaves: Sequence[Leaf], step: int, backend: Local
) -> tuple[Graph, Hashable]:
    """A graph that merges `step` results at a time, and the key of its root."""
    graph: Graph = {}
    names = {kind: unique_name(kind) for kind in ("scan", "merge")}
    few_blocks = backend.n_threads > 1 and len(leaves) < 4 * backend.n_threads
    homes = backend.homes()

    def add(kind: str, function: Callable[..., Any], *arguments: Any) -> TaskRef:
        key = names[kind], len(graph)
        graph[key] = Task(key, function, query, *arguments)
        return TaskRef(key)

    def scan_whole(bundle: Sequence[Leaf]) -> TaskRef:
        places = [(leaf.index, leaf.n_pieces) for leaf in bundle]
        return add("scan", _map_blocks, places, *(backend.handle(leaf.decode) for leaf in bundle))

    def scan_pieces(leaf: Leaf) -> TaskRef:
        block = backend.handle(leaf.decode)
        if block is leaf.decode:  # not cached: decode it once for all pieces
            graph[block.key], block = block, TaskRef(block.key)
        places = [(leaf.index, piece, leaf.n_pieces) for piece in range(leaf.n_pieces)]
        pieces = [add("scan", _map_piece, block, *place) for place in places]
        return add("merge", _fold_pieces, leaf.index, *pieces)

    def scan(family: Sequence[Leaf]) -> list[TaskRef]:
        if few_blocks and step > 2:  # threads share blocks, or some would have no work
            return [scan_pieces(one) if one.n_pieces > 1 else scan_whole([one]) for one in family]
        return [scan_whole(bundle) for bundle in _bundles(family, homes)]

    families = [scan(leaves[at : at + step]) for at in range(0, len(leaves), step)]
    if len(leaves) == 1:
        return graph, families[0][0].key
    while len(level := [add("merge", _merge, *family) for family in families]) > 1:
        families = [level[at : at + step] for at in range(0, len(level), step)]
    return graph, level[0].key


def _bundles(leaves: Sequence[Leaf], homes: Mapping[Hashable, Home]) -> Iterator[list[Leaf]]:
    """Blocks that one task scans: those cached on a worker are dealt out to its threads."""
    by_home: dict[Home, list[Leaf]] = defaultdict(list)
    for leaf in leaves:
        if home := homes.get(leaf.decode.key):
            by_home[home].append(leaf)
        else:
            yield [leaf]
    for home, own in by_home.items():
        rounds = math.ceil(sum(leaf.n_bytes for leaf in own) / home.room)
        n_tasks = min(rounds * home.n_threads, len(own))
        yield from (own[task::n_tasks] for task in range(n_tasks))


def _map_blocks(query: Query[Any], places: list[tuple[int, int]], *blocks: Block) -> Answers:
    return {
        index: _map_block(query, block, index, n_pieces)
        for (index, n_pieces), block in zip(places, blocks, strict=True)
    }


def _map_block(query: Query[Any], block: Block, index: int, n_pieces: int) -> Answer:
    sizes = []
    if n_pieces == 0:  # the first scan, which measures the block
        sizes = [(block.n_values, block.__sizeof__())]
        n_pieces = 1 + block.n_values // (LARGEST_PIECE + 1)
    results = (query.map(block.piece(piece, n_pieces), (index, piece)) for piece in range(n_pieces))
    return Answer(_fold(query, results), block.digest, sizes)


def _map_piece(query: Query[Any], block: Block, index: int, piece: int, n_pieces: int) -> Answer:
    return Answer(query.map(block.piece(piece, n_pieces), (index, piece)), block.digest, [])


def _fold_pieces(query: Query[Any], index: int, *pieces: Answer) -> Answers:
    return {index: Answer(_fold(query, (piece.result for piece in pieces)), pieces[0].digest, [])}


def _fold(query: Query[Result], results: Iterator[Result]) -> Result:
    merged = next(results)
    while batch := list(islice(results, fan_in(query.size) - 1)):
        merged = query.merge([merged, *batch])
    return merged


def _merge(query: Query[Any], *parts: Answers) -> Answers:
    found = {index: answer for part in parts for index, answer in part.items()}
    answers = [found[index] for index in sorted(found)]
    merged = Answer(
        query.merge([answer.result for answer in answers]),
        Digest.join([answer.digest for answer in answers]),
        [size for answer in answers for size in answer.sizes],
    )
    return {min(found): merged}
