"""What ``initialize`` does to an optimizer.

Methods are replaced on the instance, once and for good. The optimizer keeps its type and still
pickles, and it does not matter whether an LR scheduler wraps ``step`` before or after.
"""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from amp_shim import _step
from amp_shim._stash import Stash


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """Yield the parameters that ``optimizer`` updates. These are the ones to clip.

    With master weights they are the float32 copies; otherwise they are the model's own.
    """
    if (stash := find_stash(optimizer)) is not None:
        stash.masters.refresh()
    for group in (optimizer if stash is None else stash.optimizer).param_groups:
        yield from group["params"]


def is_optimizer(candidate: object) -> bool:
    """True for an Optimizer, and for a wrapper around one, such as LARC."""
    # zero_grad tells a wrapper from an LR scheduler, which also has `optimizer` and `step`.
    return isinstance(candidate, Optimizer) or (
        hasattr(candidate, "step")
        and hasattr(candidate, "zero_grad")
        and any(isinstance(layer, Optimizer) for layer in _layers(candidate))
    )


def can_take_masters(optimizer: object) -> bool:
    """False if a wrapped optimizer has parameter lists of its own, as ZeRO's has.

    It would go on updating the half-precision weights, from gradients that are still scaled.
    """
    lists = {
        tuple(id(group["params"]) for group in layer.param_groups)
        for layer in _layers(optimizer)
        if isinstance(layer, Optimizer)
    }
    return len(lists) == 1


def find_stash(optimizer: object) -> Stash | None:
    for layer in _layers(optimizer):
        if isinstance(stash := getattr(layer, "_amp_stash", None), Stash):
            return stash
    return None


def attach(
    optimizer: Any, master_weights: bool, originals: dict[int, Tensor] | None = None
) -> Stash:
    """Put ``optimizer`` under amp's control. See ``Masters.swap_in`` for ``originals``."""
    inner = next(layer for layer in _layers(optimizer) if isinstance(layer, Optimizer))
    stash = optimizer._amp_stash = Stash(inner, master_weights)
    _wrap(optimizer, "step", lambda step, *args, **kwargs: _step.run(stash, step, args, kwargs))
    # Resume recipes call these private methods of apex's.
    optimizer._lazy_init_maybe_master_weights = optimizer._amp_lazy_init = stash.masters.refresh
    if master_weights:
        optimizer._master_params_to_model_params = stash.masters.copy_to_model
        stash.masters.swap_in(originals)
        _wrap(inner, "zero_grad", functools.partial(_zero_grad, stash))
        _wrap(inner, "add_param_group", functools.partial(_add_param_group, stash))
    return stash


def _layers(optimizer: object) -> Iterator[Any]:
    """The object itself, then each one that it wraps."""
    seen = set()
    while optimizer is not None and id(optimizer) not in seen:
        seen.add(id(optimizer))
        yield optimizer
        optimizer = getattr(optimizer, "optim", None) or getattr(optimizer, "optimizer", None)


def _wrap(optimizer: Any, name: str, around: Callable[..., Any]) -> None:
    """Replace a method with one that calls ``around(original, ...)``."""
    original = getattr(optimizer, name)

    # LR schedulers need a bound method, and look for their own mark among its attributes.
    @functools.wraps(getattr(original, "__func__", original))
    def method(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(optimizer, name, types.MethodType(method, optimizer))


def _zero_grad(stash: Stash, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    zero_grad(*args, **kwargs)
    stash.masters.zero_grad(set_to_none=args[0] if args else kwargs.get("set_to_none", True))


def _add_param_group(stash: Stash, add: Callable[..., None], param_group: dict[str, Any]) -> None:
    known = set(map(id, stash.weights()))
    add(param_group)
    groups = stash.optimizer.param_groups
    # The optimizer's own check sees masters, so it misses a weight that is added again.
    if any(id(param) in known for param in groups[-1]["params"]):
        groups.pop()
        raise ValueError("some parameters appear in more than one parameter group")
    stash.masters.swap_in()
