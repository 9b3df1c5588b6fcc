"""The tasks of one scan: map a query over every block, and merge the results in a tree.

The tree's shape depends on the data alone, so every scheduler gives the same bits. Tasks may
share the work in any way: each returns its results by the position of their first block.
"""

from __future__ import annotations

import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Protocol, TypeVar

from dask.task_spec import Task, TaskRef

from daskgmm._engine.graphs import Graph, postponed, unique_name
from daskgmm._engine.input.blocks import LARGEST_PIECE, Block, Digest, Fragment
from daskgmm._engine.scan.backend import Local, Worker
from daskgmm._engine.threads import threads_for_task
from daskgmm._types import Groups

Result = TypeVar("Result")

# Results with more floats than this are merged two at a time, to bound the memory.
_LARGE_RESULT = 2**19
# With fewer tasks for each thread, some would be idle at the end of a scan.
_TASKS_PER_THREAD = 4
# Scheduling this many tasks takes about a second, which is more than idle threads cost.
_MANY_TASKS = 1000
# A task reads at most this many partitions, since it is repeated in full if its worker is lost.
_MOST_READS = 8


class Query(Protocol[Result]):
    """What a scan computes. `size` is the number of floats in one result."""

    @property
    def size(self) -> int: ...

    def map(self, groups: Groups, position: tuple[int, int, int]) -> Result:
        """The position is the block's index, the piece's, and how many blocks were joined."""

    def merge(self, results: Sequence[Result]) -> Result: ...


@dataclass(frozen=True)
class Answer:
    """The result for some blocks, with what the scan itself needs to know of them."""

    result: Any  # None while all rows are fragments
    digest: Digest
    sizes: list[tuple[int, int]]  # values and bytes of each block, in the first scan only
    fragments: dict[int, Fragment] = field(default_factory=dict)  # not yet in the result, by index

    def __sizeof__(self) -> int:  # Dask uses this to spill results and to place merges.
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
    few_blocks = backend.n_threads > 1 and len(leaves) < _TASKS_PER_THREAD * backend.n_threads
    layout = backend.layout(len(leaves))
    n_tasks = max(min(_TASKS_PER_THREAD * layout.n_threads, _MANY_TASKS), layout.n_threads)
    bundle_size = 1 if layout.retries else min(math.ceil(len(leaves) / n_tasks), _MOST_READS)
    n_bytes = sum(leaf.n_bytes for leaf in leaves)

    def add(kind: str, function: Callable[..., Any], *arguments: Any) -> TaskRef:
        key = names[kind], len(graph)
        graph[key] = Task(key, function, query, *arguments)
        return TaskRef(key)

    def place(leaf: Leaf) -> tuple[int, int, int]:
        """A block gets threads by its share of the data, unless each would hold a large result."""
        share = leaf.n_bytes / n_bytes if n_bytes else 1 / len(leaves)
        return leaf.index, leaf.n_pieces, round(share * layout.n_threads) if step > 2 else 1

    def scan_whole(bundle: Sequence[Leaf]) -> TaskRef:
        blocks = (backend.cached(leaf.decode.key) or postponed(leaf.decode) for leaf in bundle)
        return add("scan", _map_blocks, list(map(place, bundle)), *blocks)

    def scan_pieces(leaf: Leaf) -> TaskRef:
        if not (block := backend.cached(leaf.decode.key)):  # decode it once for all pieces
            graph[leaf.decode.key], block = leaf.decode, TaskRef(leaf.decode.key)
        places = [(leaf.index, piece, leaf.n_pieces) for piece in range(leaf.n_pieces)]
        pieces = [add("scan", _map_piece, block, *place) for place in places]
        return add("merge", _fold_pieces, leaf.index, *pieces)

    def scan(family: Sequence[Leaf]) -> list[TaskRef]:
        if few_blocks and step > 2:  # Threads must share blocks, or some would have no work.
            return [scan_pieces(one) if one.n_pieces > 1 else scan_whole([one]) for one in family]
        return [scan_whole(bundle) for bundle in _bundles(family, layout.holders, bundle_size)]

    families = [scan(leaves[at : at + step]) for at in range(0, len(leaves), step)]
    while len(families) > 1:
        level = [add("merge", _merge, False, *family) for family in families]
        families = [level[at : at + step] for at in range(0, len(level), step)]
    return graph, add("merge", _merge, True, *families[0]).key


def _bundles(
    leaves: Sequence[Leaf], holders: Mapping[Hashable, Worker | None], size: int
) -> Iterator[list[Leaf]]:
    """Blocks that one task scans.

    Those cached on a worker are divided among its threads. Of the others, up to `size` go together
    if they wait for the same inputs, or none: a task holds all its inputs at once.
    """
    by_worker: dict[Worker, list[Leaf]] = defaultdict(list)
    by_inputs: dict[frozenset[Hashable], list[Leaf]] = defaultdict(list)
    for leaf in leaves:
        if worker := holders.get(leaf.decode.key):
            by_worker[worker].append(leaf)
        elif leaf.decode.key in holders:  # the task will go to wherever the block is computed
            yield [leaf]
        else:
            by_inputs[leaf.decode.dependencies].append(leaf)
    for own in by_inputs.values():
        n_tasks = math.ceil(len(own) / size)
        yield from (own[task::n_tasks] for task in range(n_tasks))
    for worker, own in by_worker.items():
        rounds = math.ceil(sum(leaf.n_bytes for leaf in own) / worker.room)
        n_tasks = min(rounds * worker.n_threads, len(own))
        yield from (own[task::n_tasks] for task in range(n_tasks))


def scan_alone(query: Query[Any], block: Block | Fragment, leaf: Leaf) -> Answer:
    """The answer for a table of one small block, without the cost of making any task."""
    return _merge(query, True, {0: _map_block(query, block, 0, leaf.n_pieces, 1)})[0]


def _map_blocks(query: Query[Any], places: list[tuple[int, int, int]], *blocks: Any) -> Answers:
    """A block that is not cached comes as a function, so that only one is in memory at a time."""
    return {
        place[0]: _map_block(query, block() if callable(block) else block, *place)
        for place, block in zip(places, blocks, strict=True)
    }


def _map_block(
    query: Query[Any], block: Block | Fragment, index: int, n_pieces: int, n_threads: int
) -> Answer:
    sizes = []
    if n_pieces == 0:  # the first scan, which measures the block
        sizes = [(block.n_values, block.__sizeof__())]
        n_pieces = 1 + block.n_values // (LARGEST_PIECE + 1)
    if isinstance(block, Fragment):
        return Answer(None, Digest({}), sizes, {index: block})

    def map_piece(piece: int) -> Any:
        return query.map(block.piece(piece, n_pieces), (index, piece, 1))

    if (n_threads := min(n_threads, n_pieces)) <= 1:
        return Answer(_fold(query, map(map_piece, range(n_pieces))), block.digest, sizes)
    with ThreadPoolExecutor(threads_for_task(n_threads), "daskgmm") as pool:
        return Answer(_fold(query, pool.map(map_piece, range(n_pieces))), block.digest, sizes)


def _map_piece(query: Query[Any], block: Block, index: int, piece: int, n_pieces: int) -> Answer:
    return Answer(query.map(block.piece(piece, n_pieces), (index, piece, 1)), block.digest, [])


def _fold_pieces(query: Query[Any], index: int, *pieces: Answer) -> Answers:
    return {index: Answer(_fold(query, (piece.result for piece in pieces)), pieces[0].digest, [])}


def _fold(query: Query[Result], results: Iterator[Result]) -> Result:
    merged = next(results)
    while batch := list(islice(results, fan_in(query.size) - 1)):
        merged = query.merge([merged, *batch])
    return merged


def _merge(query: Query[Any], is_root: bool, *parts: Answers) -> Answers:
    """Merge results. Fragments are passed up the tree until together they make a block."""
    found = {index: answer for part in parts for index, answer in part.items()}
    answers = [found[index] for index in sorted(found)]
    if len(answers) == 1 and not answers[0].fragments:
        return found
    fragments = {index: each for answer in answers for index, each in answer.fragments.items()}
    if fragments and (is_root or not Fragment.are_few(list(fragments.values()))):
        block = Fragment.join(list(fragments.values()))
        result = query.map(block.groups, (min(fragments), 0, len(fragments)))
        answers, fragments = [*answers, Answer(result, block.digest, [])], {}
    merged, *others = [answer.result for answer in answers if answer.result is not None] or [None]
    if others:
        merged = query.merge([merged, *others])
    digest = Digest.join([answer.digest for answer in answers])
    sizes = [size for answer in answers for size in answer.sizes]
    return {min(found): Answer(merged, digest, sizes, fragments)}
