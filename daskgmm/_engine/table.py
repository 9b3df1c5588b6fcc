"""Scans: map a query over every block, and merge the results in a tree."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol, TypeVar

from dask.task_spec import Task, TaskRef
from dask.utils import parse_bytes

from daskgmm._engine.backend import Graph, Local, open_backend, unique_name
from daskgmm._engine.blocks import Block, Decoder, Digest, plain_errors
from daskgmm._engine.kinds import (
    is_lazy,
)
from daskgmm._engine.progress import Progress
from daskgmm._engine.source import LARGEST_PIECE, Source, count_pieces
from daskgmm._types import Data, Groups

Result = TypeVar("Result")

_LARGE_RESULT = 2**20  # floats; such results merge two at a time


class Query(Protocol[Result]):
    @property
    def size(self) -> int: ...

    def map(self, groups: Groups, position: tuple[int, int]) -> Result: ...

    def merge(self, results: Sequence[Result]) -> Result: ...


@dataclass(frozen=True)
class _Answer:
    result: Any
    digest: Digest
    sizes: list[tuple[int, int]]  # values and bytes of each block, in the first scan only

    def __sizeof__(self) -> int:  # by this Dask's workers spill, and merges go to the larger part
        arrays: list[pickle.PickleBuffer] = []
        rest = pickle.dumps(self, protocol=5, buffer_callback=arrays.append)
        return len(rest) + sum(array.raw().nbytes for array in arrays)


class Table:
    """The user's rows as blocks, for as long as one call lasts.

    The tree's shape depends on the data alone, so every scheduler gives the same bits.
    """

    def __init__(
        self,
        source: Source,
        decoder: Decoder,
        cache_size: int | str,
        backend: Local,
        mapper: Callable[..., Iterable[Any]],
        progress: Progress,
    ) -> None:
        self.schema = decoder.schema
        self.label_dtype = source.label_dtype
        self.mapper = mapper
        self.progress = progress
        self.n_blocks = len(source.blocks)
        self.n_passes = source.counting_passes
        self._backend = backend
        self._graph = source.graph
        name = unique_name("block")
        self._decodes = [Task((name, i), decoder, *parts) for i, parts in enumerate(source.blocks)]
        self._cache_size: int | str | None = cache_size  # None once it is spent
        self._first: _Answer | None = None

    def scan(self, query: Query[Result]) -> Result:
        with plain_errors():
            if self._first and self._cache_size is not None:
                self._fill_cache(self._first.sizes, self._cache_size)
                self._cache_size = None
            graph, root = self._plan(query)
            if len(graph) == 1 and not self._graph:  # one small block is not worth a scheduler
                answer = graph[root]()
            else:
                (answer,) = self._backend.run(self._graph | graph, [root])
        self._first = self._first or _Answer(None, answer.digest, answer.sizes)
        if not answer.digest.matches(self._first.digest):
            raise ValueError(
                "The rows of X changed between two passes. Is there an unseeded random step "
                "upstream, or a file that was replaced? Seed the step, or fix the rows first with "
                "X.persist() or to_parquet."
            )
        self.n_passes += 1
        self.progress.count_pass()
        return answer.result

    def close(self) -> None:
        """Let go of the data, which a traceback would otherwise keep alive."""
        self._graph, self._decodes = {}, []

    def _fill_cache(self, sizes: list[tuple[int, int]], cache_size: int | str) -> None:
        """Pin a fixed set of blocks: on a cyclic scan, evicting the oldest would never hit."""
        room = self._backend.cache_budget() if cache_size == "auto" else cache_bytes(cache_size)
        chosen: Graph = {}
        for decode, (_, n_bytes) in zip(self._decodes, sizes, strict=True):
            if n_bytes <= room:
                chosen[decode.key] = decode
                room -= n_bytes
        if chosen:
            self._backend.pin(self._graph | chosen, list(chosen))

    def _plan(self, query: Query[Any]) -> tuple[Graph, Hashable]:
        graph: Graph = {}
        names = {kind: unique_name(kind) for kind in ("scan", "merge")}

        def add(kind: str, function: Callable[..., Any], *arguments: Any) -> TaskRef:
            key = names[kind], len(graph)
            graph[key] = Task(key, function, *arguments)
            return TaskRef(key)

        sizes = self._first.sizes if self._first else []
        total, d = sum(n_values for n_values, _ in sizes), len(self.schema.positions)
        share_blocks = self.n_blocks < 4 * self._backend.n_threads > 4 and _fan_in(query) > 2
        level = []
        for index, decode in enumerate(self._decodes):
            n_pieces = count_pieces(sizes[index][0], total, d) if sizes else 0
            pinned = decode.key in self._backend.pinned
            block = self._backend.handle(decode.key) if pinned else decode
            if share_blocks and n_pieces > 1:  # too few blocks to keep all threads busy
                if not pinned:
                    graph[decode.key], block = decode, TaskRef(decode.key)
                pieces = [
                    add("scan", _map_piece, query, block, index, piece, n_pieces)
                    for piece in range(n_pieces)
                ]
                level.append(add("merge", _fold_pieces, query, *pieces))
            else:
                level.append(add("scan", _map_block, query, block, index, n_pieces))
        while len(level) > 1:
            step = _fan_in(query)
            starts = range(0, len(level), step)
            level = [add("merge", _merge, query, *level[at : at + step]) for at in starts]
        return graph, level[0].key


@contextmanager
def open_table(
    X: Data,
    decoder: Decoder,
    weights: Data = None,
    labels: Data = None,
    cache_size: int | str = 0,
    progress: Progress | None = None,
) -> Iterator[Table]:
    """Leaving the block, also by an error, frees every cached block and thread."""
    with open_backend(is_lazy(X)) as (backend, mapper), progress or Progress(0) as shown:
        with plain_errors():
            source = Source.of(X, decoder.schema, weights, labels, backend)
        table = Table(source, decoder, cache_size, backend, mapper, shown)
        try:
            yield table
        finally:
            table.close()


def cache_bytes(cache_size: int | str) -> float:
    try:
        size = 0 if cache_size == "auto" else parse_bytes(cache_size)
    except (ValueError, OverflowError):
        size = -1
    if size < 0:
        raise ValueError(f'cache_size must be "auto", bytes or such as "2GB", not {cache_size!r}.')
    return size


def _fan_in(query: Query[Any]) -> int:
    return 2 if query.size > _LARGE_RESULT else 16


def _map_block(query: Query[Any], block: Block, index: int, n_pieces: int) -> _Answer:
    sizes = [] if n_pieces else [(block.n_values, block.__sizeof__())]
    n_pieces = n_pieces or 1 + block.n_values // (LARGEST_PIECE + 1)
    results = (query.map(block.piece(piece, n_pieces), (index, piece)) for piece in range(n_pieces))
    return _Answer(_fold(query, results), block.digest, sizes)


def _map_piece(query: Query[Any], block: Block, index: int, piece: int, n_pieces: int) -> _Answer:
    return _Answer(query.map(block.piece(piece, n_pieces), (index, piece)), block.digest, [])


def _fold_pieces(query: Query[Any], *pieces: _Answer) -> _Answer:
    return _Answer(_fold(query, (piece.result for piece in pieces)), pieces[0].digest, [])


def _fold(query: Query[Result], results: Iterator[Result]) -> Result:
    merged = next(results)
    while batch := list(islice(results, _fan_in(query) - 1)):
        merged = query.merge([merged, *batch])
    return merged


def _merge(query: Query[Any], *answers: _Answer) -> _Answer:
    return _Answer(
        query.merge([answer.result for answer in answers]),
        Digest.join([answer.digest for answer in answers]),
        [size for answer in answers for size in answer.sizes],
    )
