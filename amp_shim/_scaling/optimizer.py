"""What ``initialize`` does to an optimizer.

Methods are replaced on the instance, once and for good. The optimizer keeps its type and still
pickles, and it does not matter whether an LR scheduler wraps ``step`` before or after.
"""

import functools
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from amp_shim._scaling import step
from amp_shim._scaling.stash import Stash


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """Yield the parameters that ``optimizer`` updates. These are the ones to clip.

    With master weights they are the float32 copies; otherwise they are the model's own.
    """
    if (stash := find_stash(optimizer)) is None:
        for group in optimizer.param_groups:
            yield from group["params"]
        return
    with stash.masters.handed_out():
        yield from stash.params()


def is_optimizer(candidate: object) -> bool:
    """True for an Optimizer, and for a wrapper around one, such as LARC."""
    # zero_grad tells a wrapper from an LR scheduler, which also has `optimizer` and `step`.
    return isinstance(candidate, Optimizer) or (
        hasattr(candidate, "step")
        and hasattr(candidate, "zero_grad")
        and any(isinstance(layer, Optimizer) for layer in _layers(candidate))
    )


def unwrapped(optimizer: object) -> Optimizer:
    return next(layer for layer in _layers(optimizer) if isinstance(layer, Optimizer))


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
    """Put ``optimizer`` under amp's control. See ``Masters.reserve`` for ``originals``."""
    inner = unwrapped(optimizer)
    stash = optimizer._amp_stash = Stash(inner, master_weights)
    _wrap(optimizer, "step", lambda own, *args, **kwargs: step.run(stash, own, args, kwargs))
    for held in vars(inner).values():
        if isinstance(held, Optimizer) and held.param_groups is inner.param_groups:
            held.register_step_post_hook(functools.partial(step.note_inner_step, stash))
    # Resume recipes call these private methods of apex's.
    optimizer._lazy_init_maybe_master_weights = optimizer._amp_lazy_init = stash.masters.refresh
    if master_weights:
        optimizer._master_params_to_model_params = stash.masters.copy_to_model
        stash.masters.reserve(originals or {})
        _wrap(inner, "state_dict", functools.partial(_state_dict, stash))
        _wrap(inner, "__getstate__", functools.partial(_pickled_state, stash))
        _wrap(inner, "zero_grad", functools.partial(_zero_grad, stash))
        _wrap(inner, "add_param_group", functools.partial(_add_param_group, stash))
    _wrap(inner, "load_state_dict", functools.partial(_load_state_dict, stash))
    stash.masters.restore()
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
    stash.masters.follow_model()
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
    stash.masters.follow_model()


def _state_dict(stash: Stash, state_dict: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    masters = stash.masters.saved()
    saved = state_dict(*args, **kwargs)
    if isinstance(saved, dict) and len(saved.get("param_groups", ())) == len(masters):
        groups = zip(saved["param_groups"], masters, strict=True)
        saved["param_groups"] = [{**group, **added} for group, added in groups]
    return saved


def _load_state_dict(stash: Stash, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # First, because loading casts the state to the dtype of each parameter.
    stash.masters.follow_model()
    result = load(*args, **kwargs)
    stash.masters.restore()
    return result


def _pickled_state(stash: Stash, getstate: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A copy is not under amp's control, so it must refer to the model's weights themselves."""
    masters, weight_of = stash.masters.saved(), stash.masters.weight_of
    own = stash.optimizer
    groups = [
        {**group, **added, "params": list(map(weight_of, group["params"]))}
        for group, added in zip(own.param_groups, masters, strict=True)
    ]
    state = defaultdict(dict, {weight_of(param): entry for param, entry in own.state.items()})
    return {**getstate(), "param_groups": groups, "state": state}
