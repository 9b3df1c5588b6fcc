"""What Gaussians and factor analysers share: the order in which a job's rows are swept."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from daskgmm._kernels.compiled import screening
from daskgmm._kernels.compiled.job import Job
from daskgmm._kernels.compiled.layout import Sums
from daskgmm._kernels.compiled.missing import describe_patterns
from daskgmm._kernels.compiled.screening import Attempt
from daskgmm._kernels.levels import Lookup
from daskgmm._kernels.results import SweepResult, Wanted
from daskgmm._types import FloatArray, IntArray, Rows


class BaseSweeper(ABC):
    """A density, in the forms that the kernels take. Threads may share it."""

    k: int
    d: int
    dense: bool  # whether a component is best evaluated on a long run of rows
    screened_sweeps: dict[Any, Callable[..., tuple[int, int]]]  # the kernel for each kind of model

    def sweep(
        self, rows: Rows, wanted: Wanted, margin: float, rough: bool, lookup: Lookup
    ) -> SweepResult:
        job = Job.of(rows, lookup, wanted, margin, self.k, self._zero_moments)
        entropy: FloatArray | float = 0.0
        imputed = rows.values
        if rows.has_missing and (patterns := _patterns(job))[1].any():
            entropy, imputed = self._sweep_by_pattern(job, patterns, rough, wanted.impute)
        else:
            self._sweep_complete(job, rough)
        return job.result(self._trimmed(job.sums), entropy, imputed)

    @abstractmethod
    def _sweep_complete(self, job: Job, rough: bool) -> None: ...

    @property
    @abstractmethod
    def _missing_bounds(self) -> Any:
        """Its `model` method makes the model for rows with missing values."""

    @abstractmethod
    def _zero_moments(self) -> tuple[FloatArray, FloatArray]:
        """The first and second moments of no rows, padded as the kernels need them."""

    @abstractmethod
    def _trimmed(self, sums: Sums) -> tuple[FloatArray, FloatArray]:
        """The moments without that padding."""

    def _sweep_screened(
        self, job: Job, attempts: Iterable[Attempt], model_of: Callable[..., Any]
    ) -> int:
        """Try each head in turn while that may pay, and count the rows that are done."""
        n, done, kept_a_row, batch = len(job), 0, screening.FEW, None
        for heads, limits in attempts:
            if kept_a_row * limits.kept_cost > limits.most_spent:
                continue
            if batch is None:
                size = screening.batch_size(n, self.k, self.d, self.dense)
                batch = screening.new_batch(size, self.k, self.d)
            model, screen = model_of(batch, *heads)
            sweep = self.screened_sweeps[type(model)]
            stop, kept = job.run(sweep, model, screen, batch, limits, done)
            done, kept_a_row = stop, kept / (stop - done)
            if done == n:
                break
        return done

    def _sweep_by_pattern(
        self, job: Job, patterns: IntArray, rough: bool, impute: bool
    ) -> tuple[FloatArray, FloatArray]:
        """Sweep the complete rows as usual, and the others in the order of their patterns.

        Returns the entropy of each row's missing values, and the rows with those imputed.
        """
        counts = patterns[1]
        if len(complete := np.flatnonzero(counts == 0)):
            with job.part(complete) as part:
                self._sweep_complete(part, rough)
        order = np.flatnonzero(counts)
        order = order[np.lexsort(patterns[:, order])]
        entropy = np.zeros(len(job.by_row.log_density))
        imputed = np.array(job.values[: len(job) if impute else 0], float)
        with job.part(order) as part:
            own_entropy = np.zeros(len(part.by_row.log_density))
            filled = np.nan_to_num(imputed[order], copy=False) if impute else imputed
            most = counts.max() if self.d < np.iinfo(counts.dtype).max else self.d
            attempts = screening.attempts_with_missing_values(self.k, self.d)
            outputs = {"most_missing": int(most), "entropy": own_entropy, "imputed": filled}
            self._sweep_screened(part, attempts, partial(self._missing_bounds.model, **outputs))
        if len(entropy):
            entropy[order] = own_entropy / part.weights if len(part.weights) else own_entropy
        if impute:
            imputed[order] = filled
        return entropy, imputed


def _patterns(job: Job) -> IntArray:
    """(2, n): a hash of which features each row lacks, and how many."""
    patterns: Any = np.empty((2, len(job)), np.uint16)
    describe_patterns(*job.cells, patterns)
    return patterns
