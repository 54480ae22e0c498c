"""Apply a function to the items of nested arguments, keeping each container's type."""

import copy
from collections import UserDict, deque
from collections.abc import Callable, Mapping
from typing import Any


def map_items(function: Callable[[Any], Any], value: Any) -> Any:
    """Map over one level of ``value``. Where nothing changes, ``value`` itself comes back."""
    if isinstance(value, Mapping):
        return _map_values(function, value)
    if not isinstance(value, (list, tuple, set, frozenset, deque)):
        return value
    items = [function(item) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    if isinstance(value, deque):
        return deque(items, value.maxlen)
    kind: Any = type(value)
    return kind(*items) if hasattr(value, "_fields") else kind(items)


def _map_values(function: Callable[[Any], Any], mapping: Mapping[Any, Any]) -> Any:
    mapped = {key: function(value) for key, value in mapping.items()}
    changed = {key: value for key, value in mapped.items() if value is not mapping[key]}
    if not changed:
        return mapping
    # A shallow copy of any other mapping could share its storage with the caller's.
    if type(mapping) is dict or not isinstance(mapping, (dict, UserDict)):
        return mapped
    result = copy.copy(mapping)
    # Not update(), which the output classes of Hugging Face models forbid.
    for key, new in changed.items():
        result[key] = new
    return result
