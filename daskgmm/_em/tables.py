"""The table interface that EM uses, with adapters for an in-memory sample and regrouped rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from daskgmm._engine.scan.progress import Progress
from daskgmm._summaries.queries import Position, Scannable
from daskgmm._types import Groups


class Fittable(Scannable, Protocol):
    progress: Progress
    n_passes: int
    in_memory: bool

    def elsewhere(
        self, function: Callable[[Any], Any], jobs: Sequence[Any], own_threads: int
    ) -> list[Any] | None: ...

    def memory_per_thread(self) -> float | None: ...


class Held:
    """A sample of a table's rows on the driver. Its scans read no data, and show no progress."""

    def __init__(self, table: Fittable, groups: Groups) -> None:
        self.encoding, self.mapper, self.elsewhere = table.encoding, table.mapper, table.elsewhere
        self.n_blocks, self.n_passes, self.progress = 1, 0, Progress(0)
        self.in_memory, self._groups = True, groups

    def scan(self, query: Any) -> Any:
        return query.map(self._groups, (0, 0, 1))

    def memory_per_thread(self) -> float | None:
        return None


class Regrouped:
    """A table whose blocks are each passed through `regroup`, in their tasks."""

    def __init__(self, table: Fittable, regroup: Callable[[Groups], Groups]) -> None:
        self.encoding, self.mapper, self.elsewhere = table.encoding, table.mapper, table.elsewhere
        self.n_blocks, self.n_passes, self.progress = table.n_blocks, table.n_passes, table.progress
        self.in_memory, self._table, self._regroup = table.in_memory, table, regroup

    def scan(self, query: Any) -> Any:
        result = self._table.scan(_AfterRegrouping(query, self._regroup))
        self.n_passes = self._table.n_passes
        return result

    def memory_per_thread(self) -> float | None:
        return self._table.memory_per_thread()


@dataclass(frozen=True)
class _AfterRegrouping:
    query: Any
    regroup: Callable[[Groups], Groups]

    @property
    def size(self) -> int:
        return self.query.size

    def map(self, groups: Groups, position: Position) -> Any:
        return self.query.map(self.regroup(groups), position)

    def merge(self, results: Sequence[Any]) -> Any:
        return self.query.merge(results)
