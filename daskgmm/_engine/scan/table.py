"""The user's rows as blocks, which a fit scans again and again and caches as far as they fit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import call
from typing import Any

from dask.task_spec import Task, TaskRef
from dask.utils import parse_bytes

from daskgmm._encoding.encoding import Encoding
from daskgmm._encoding.levels import Levels
from daskgmm._engine.errors import scan_errors
from daskgmm._engine.graphs import Graph, absorb, held_once, unique_name
from daskgmm._engine.input.blocks import Block, Decoder, Digest, Fragment
from daskgmm._engine.input.encoder import Encoder
from daskgmm._engine.input.kinds import is_chunked
from daskgmm._engine.input.source import Source, count_pieces
from daskgmm._engine.scan.backend import Local, open_backend
from daskgmm._engine.scan.progress import Progress
from daskgmm._engine.scan.tree import Answer, Leaf, Query, Result, fan_in, plan, scan_alone
from daskgmm._types import Data, Mapper

# A scan whose results together have at most this many floats may hold them all at once.
_LIGHT_SCAN = 2**22


class Table:
    """Blocks that can be scanned, for as long as one call lasts."""

    def __init__(
        self,
        source: Source,
        decoder: Decoder,
        cache_size: int | str,
        backend: Local,
        mapper: Mapper,
        progress: Progress,
    ) -> None:
        self.encoding = decoder.encoder.encoding or Encoding(tuple(decoder.schema.features))
        self.label_dtype = source.label_dtype
        self.mapper = mapper
        self.progress = progress
        self.n_blocks = len(source.blocks)
        self.n_passes = source.counting_passes
        self.in_memory = not source.graph
        self._backend = backend
        self._graph = source.graph
        name = unique_name("block")
        decode: tuple[Any, ...] = (decoder,)
        if decoder.large and self._graph:
            key = unique_name("decoder")
            self._graph, decode = self._graph | held_once(key, decoder), (call, TaskRef(key))
        tasks = [Task((name, index), *decode, *parts) for index, parts in enumerate(source.blocks)]
        # With fewer blocks than threads, the steps that make a block should run in parallel.
        if self._graph and len(tasks) >= backend.layout(len(tasks)).n_threads:
            tasks = absorb(tasks, self._graph, backend.is_annotated_as_ours)
        self._leaves = [Leaf(index, task) for index, task in enumerate(tasks)]
        self._cache_size: int | str | None = cache_size  # None once the cache is filled
        self._digest: Digest | None = None  # of the first scan
        self._sizes: list[tuple[int, int]] = []  # each block's values and bytes
        self._only_block: Block | Fragment | None = None  # of a small table in memory

    def scan(self, query: Query[Result]) -> Result:
        with scan_errors():
            answer = self._answer(query)
        if self._digest is None:
            self._digest = answer.digest
            self._measure(answer.sizes)
        elif self._only_block is None and not answer.digest.matches(self._digest):
            raise ValueError(
                "The rows of X changed between two passes. Is there an unseeded random step "
                "upstream, or a file that was replaced? Seed the step, or fix the rows first with "
                "X.persist() or to_parquet."
            )
        self.n_passes += 1
        self.progress.count_pass()
        return answer.result

    @property
    def levels(self) -> Mapping[int, Levels]:
        """What the first scan saw of each categorical feature."""
        assert self._digest is not None
        return self._digest.levels

    def encode(self, encoding: Encoding, takes_negatives: bool = False) -> None:
        """Give every later scan the model's columns in place of the user's features."""
        if encoding.is_plain:
            return
        self.encoding, encoder = encoding, Encoder.of(encoding, takes_negatives=takes_negatives)
        self._leaves = [
            Leaf(leaf.index, Task(leaf.decode.key, _encoded, encoder, leaf.decode))
            for leaf in self._leaves
        ]
        if self._only_block is not None:
            self._only_block = self._only_block.encoded(encoder)
        growth = len(encoding.column_names) / len(encoding.names)
        self._measure([(int(n * growth), int(max(b, 8 * n) * growth)) for n, b in self._sizes])

    def elsewhere(
        self, function: Callable[[Any], Any], jobs: Sequence[Any], own_threads: int
    ) -> list[Any] | None:
        """`function` of a copy of each job, on a cluster's workers.

        None if that would be no faster than here, where a job can use up to `own_threads`.
        """
        with scan_errors():
            return self._backend.elsewhere(function, jobs, own_threads)

    def map_shuffled(self, choose: Any, function: Callable[[Any], Any], n_parts: int) -> list[Any]:
        """A pass that brings the `KeyedRows` of each key together. `shuffle.py` has the details."""
        from daskgmm._engine.scan.shuffle import map_shuffled

        blocks, width = [leaf.decode for leaf in self._leaves], len(self.encoding.column_names)
        with scan_errors():
            found = map_shuffled(
                self._graph, blocks, self._backend, choose, width, function, n_parts
            )
        self.n_passes += 1
        self.progress.count_pass()
        return found

    def memory_per_thread(self) -> float | None:
        """The least memory that a thread of a cluster's worker has. None on this machine."""
        return self._backend.memory_per_thread()

    def close(self) -> None:
        """Let go of the data, which a traceback would otherwise keep alive."""
        self._graph, self._leaves, self._only_block = {}, [], None

    def _answer(self, query: Query[Any]) -> Answer:
        if not self._graph and self.n_blocks == 1 and (leaf := self._leaves[0]).n_pieces <= 1:
            self._only_block = self._only_block or leaf.decode({})
            return scan_alone(query, self._only_block, leaf)
        size, step = query.size, fan_in(query.size)
        if self._digest is not None:
            self._fill_cache()
            size += self._digest.size
            step = fan_in(size, most=256)
        graph, root = plan(query, self._leaves, step, self._backend)
        reads_source = bool(self._graph) and len(self._backend.pinned) < self.n_blocks
        if reads_source or (len(graph) + self.n_blocks) * size > _LIGHT_SCAN:
            return self._backend.run(self._graph | graph, [root])[0][0]
        return self._backend.run_light(graph, root)[0]

    def _measure(self, sizes: list[tuple[int, int]]) -> None:
        self._sizes = sizes
        total, d = sum(n_values for n_values, _ in sizes), len(self.encoding.column_names)
        self._leaves = [
            Leaf(leaf.index, leaf.decode, count_pieces(n_values, total, d), n_bytes)
            for leaf, (n_values, n_bytes) in zip(self._leaves, sizes, strict=True)
        ]

    def _fill_cache(self) -> None:
        """Keep a fixed set of blocks. A cache that evicted the oldest would never be hit."""
        size, self._cache_size = self._cache_size, None
        if size is None:
            return
        room = self._backend.cache_budget() if size == "auto" else cache_bytes(size)
        chosen: Graph = {}
        for leaf in self._leaves:
            if leaf.n_bytes <= room:
                # A view of rows in memory costs nothing, but one of a partition keeps all of it.
                compact = Task(leaf.decode.key, _compacted, leaf.decode)
                chosen[leaf.decode.key] = compact if self._graph else leaf.decode
                room -= leaf.n_bytes
        if chosen:
            self._backend.pin(self._graph | chosen, list(chosen))


def _encoded(encoder: Encoder, block: Block | Fragment) -> Block | Fragment:
    return block.encoded(encoder)


def _compacted(block: Block | Fragment) -> Block | Fragment:
    return block.compacted() if isinstance(block, Block) else block


@contextmanager
def open_table(
    X: Data,
    decoder: Decoder,
    weights: Data = None,
    labels: Data = None,
    cache_size: int | str = 0,
    progress: Progress | None = None,
) -> Iterator[Table]:
    """Open X for scans. On exit, also by an error, every cached block and thread is freed."""
    with open_backend(is_chunked(X)) as (backend, mapper), progress or Progress(0) as shown:
        with scan_errors():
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
