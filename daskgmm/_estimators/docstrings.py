"""Lets `help()` describe a parameter that several estimators share, from one text."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import TypeVar

Kind = TypeVar("Kind", bound=type)

_ATTRIBUTES = "\n\nAttributes:"
_ENTRY = re.compile(r"\n {4}(\w+): .*(?:\n {8}.*)*")  # a name, its text, and its further lines


def with_parameters_of(source: type) -> Callable[[Kind], Kind]:
    """A class decorator. It copies the entries of `source` for parameters that the class omits."""

    def complete(kind: Kind) -> Kind:
        own, divider, attributes = inspect.cleandoc(kind.__doc__ or "").partition(_ATTRIBUTES)
        wanted = inspect.signature(kind).parameters.keys() - set(_ENTRY.findall(own))
        entries = _ENTRY.finditer(inspect.cleandoc(source.__doc__ or ""))
        shared = "".join(entry[0] for entry in entries if entry[1] in wanted)
        kind.__doc__ = own + shared + divider + attributes
        return kind

    return complete
