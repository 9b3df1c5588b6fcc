"""Warnings that point at the user's own line."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Hashable, Sequence
from types import FrameType


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called into this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and _is_ours(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def _is_ours(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__") or ""  # code run by `exec` may have none
    return module.startswith(("daskgmm.", "contextlib"))


def each_column(names: Sequence[Hashable]) -> str:
    """The subject of a sentence about one column or several. Its verb is always singular."""
    listed = ", ".join(map(repr, names[:20])) + (" and more" if len(names) > 20 else "")
    return f"Column {listed}" if len(names) == 1 else f"Each of the columns {listed}"
