"""Finds clusters that have collapsed, and describes them for a warning."""

from __future__ import annotations

import numpy as np

from daskgmm._model.mixture import Mixture
from daskgmm._summaries.summary import DataSummary


def defects(mixture: Mixture, summary: DataSummary) -> list[str]:
    """A note for each cluster that has too few rows, or no spread in some direction."""
    model, numeric, d = mixture.model, summary.numeric, mixture.model.n_numeric
    if not d:
        return []
    means, variances, conditional = (each[:, :d] for each in model.moments(mixture.parameters))
    rows, varying = mixture.shares * summary.counted_rows, ~numeric.columns.constant
    limits = model.prior.collapsed(variances)
    flat = (conditional <= limits) & varying
    on_one_value = flat & (variances <= 2 * limits)
    if flat.any() and (null := numeric.whole.null_space) is not None:
        flat &= on_one_value | ~null.involves  # a relation that all rows obey is not a collapse
    needed = model.rows_needed - (d - varying.sum()) * (model.rows_needed > d)
    notes = []
    for j in np.flatnonzero(flat.any(axis=1) | (rows < needed - 0.5)):
        if rows[j] < needed - 0.5:
            notes.append(
                f"component {j} holds only {rows[j]:.0f} row(s), too few for a "
                f"{model.components[0].name} covariance of {d} column(s)"
            )
        elif note := _repeated_value(numeric, np.flatnonzero(on_one_value[j]), means[j], rows[j]):
            notes.append(f"the {rows[j]:,.0f} rows of component {j} all have {note}")
        elif model.prior.types is not None and (related := flat[j] & ~on_one_value[j]).any():
            notes.append(
                f"in the {rows[j]:,.0f} rows of component {j}, column "
                f"{numeric.names[related.argmax()]!r} follows exactly from other columns"
            )
    return notes


def _repeated_value(
    numeric: DataSummary, columns: np.ndarray, means: np.ndarray, rows: float
) -> str:
    """The first of these columns in which most of a cluster's rows could share one value."""
    sample = numeric.drawn
    for i in columns:
        column = sample.values[:, i]
        nearest = column[np.nan_to_num(abs(column - means[i]), nan=np.inf).argmin()]
        if sample.weights[column == nearest].sum() > rows * numeric.row_weight / 2:
            value = np.exp(nearest) if i in numeric.logged else nearest
            return f"the value {value:.10g} in column {numeric.names[i]!r}"
    return ""
