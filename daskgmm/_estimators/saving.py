"""Converts estimators to and from the records that `_storage` writes and reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from sklearn import config_context
from sklearn.base import BaseEstimator

from daskgmm._storage import archive
from daskgmm._storage.format import LAYOUTS, SETTINGS, Record

# One of our estimators. Their base class imports this module, so it cannot be named here.
Estimator: TypeAlias = Any

_ROUTED_METHODS = "fit", "partial_fit", "score", "transform"
_SAVED_CLASSES: dict[str, type[Estimator]] = {}


def saved(kind: type[Any]) -> Any:
    """Mark a class as the one that a layout of this name stands for."""
    _SAVED_CLASSES[kind.__name__] = kind
    return kind


def save(estimator: Estimator, path: Any, storage_options: Mapping[str, Any]) -> None:
    content = archive.pack(_to_record(estimator))
    archive.unpack(content, _from_record)  # Nothing is written that would not open.
    archive.write(content, path, storage_options)


def load(path: Any, storage_options: dict[str, Any] | None = None) -> Any:
    """Open what an estimator's `save` wrote. No code in the file is run.

    Args:
        path: A local path or an fsspec URL.
        storage_options: Passed to fsspec, as in Dask's readers.

    Raises:
        ValueError: If the file is damaged, is no saved model, or comes from a newer release.
    """
    return archive.read(path, storage_options or {}, _from_record)


def _to_record(estimator: Estimator) -> Record:
    name = _saved_class(estimator).__name__
    fields = {"transform_output": estimator._transform_output, "requests": _requests(estimator)}
    if estimator.__sklearn_is_fitted__():
        public = (field for field in LAYOUTS[name].fields if field.endswith("_"))
        fields |= {field: getattr(estimator, field, None) for field in public}
        fields |= estimator._export_fields()
    present = {field: value for field, value in fields.items() if value is not None}
    parameters = estimator.get_params(deep=False)
    return Record(name, *(_convert(v, BaseEstimator, _to_record) for v in (parameters, present)))


def _from_record(record: Record) -> Estimator:
    parameters, fields = (
        _convert(dict(values), Record, _from_record)
        for values in (record.parameters, record.fields)
    )
    estimator = _SAVED_CLASSES[record.name](**parameters)
    estimator.set_output(transform=fields.get("transform_output"))
    with config_context(enable_metadata_routing=True):
        for method in set(_ROUTED_METHODS) & fields.get("requests", {}).keys():
            getattr(estimator, f"set_{method}_request")(**fields["requests"][method])
    if not fields.keys() <= SETTINGS.keys():
        estimator._assign({name: fields[name] for name in fields if name.endswith("_")})
        estimator._import_fields(fields)
    return estimator


def _convert(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """The value, with `convert` applied to each `kind` in it."""
    if isinstance(value, kind):
        return convert(value)
    if type(value) is dict:
        return {key: _convert(item, kind, convert) for key, item in value.items()}
    return [_convert(item, kind, convert) for item in value] if type(value) is list else value


def _saved_class(estimator: Estimator) -> type[Estimator]:
    """The class that `load` will give, unless that would lose what a subclass adds."""
    ancestors = type(estimator).__mro__
    own = next(kind for kind in ancestors if kind in _SAVED_CLASSES.values())
    added = estimator.get_params(deep=False).keys() - LAYOUTS[own.__name__].parameters
    for subclass in set(ancestors) - set(own.__mro__):
        added |= {name for name in vars(subclass) if _overrides(own, name)}
    if added:
        raise TypeError(
            f"{type(estimator).__name__} cannot be saved: it would open as a {own.__name__}, "
            f"without its own {sorted(added)}. Pickle it instead."
        )
    return own


def _overrides(kind: type, name: str) -> bool:
    """Whether a subclass's member of this name replaces behaviour of ours."""
    made_for_every_subclass = name.startswith(("__", "_abc", "_sklearn")) or "_request" in name
    return hasattr(kind, name) and not made_for_every_subclass


def _requests(estimator: Estimator) -> dict[str, dict[str, Any]] | None:
    """What was chosen with `set_fit_request` and its like."""
    routing, chosen = estimator.get_metadata_routing(), {}
    for method in _ROUTED_METHODS:
        requests = getattr(routing, method).requests
        if own := {name: alias for name, alias in requests.items() if alias is not None}:
            chosen[method] = own
    return chosen or None
