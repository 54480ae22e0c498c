"""Casts during a backward pass: off for PyTorch's derivatives, and on for the script's own code.

apex cast only what was called from Python, so scripts rely on both halves of that.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from amp_shim import _torch
from amp_shim._autocast import casts
from amp_shim._process import Change


def install(change: Change) -> None:
    _keep_backward_uncast(change)
    _cast_custom_backward(change)
    _cast_new_hooks(change)


def cast_existing_hooks(params: Iterable[Tensor]) -> None:
    for param in params:
        for hooks in _torch.backward_hooks(param):
            hooks.update({key: _with_casts(hook) for key, hook in hooks.items()})


def _keep_backward_uncast(change: Change) -> None:
    """Under autocast, the backward of a float32 op would run in float16 and overflow."""

    def uncast(run_backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run_backward)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with casts.Only():
                return run_backward(*args, **kwargs)

        return wrapper

    for module, name in _torch.BACKWARD_ENGINE:
        change.replace(module, name, uncast(_torch.member(module, name)))


def _cast_custom_backward(change: Change) -> None:
    """Run a Function's backward with the casts of its forward, like ``torch.amp.custom_bwd``.

    Functions written for apex multiply float16 gradients by float32 weights and expect a cast.
    """
    apply: Callable[..., Any] = _torch.FunctionNode.apply

    def remember(node: Any) -> None:
        if not _torch.is_torch_function(node):
            node._amp_shim_casts = casts.active()

    @functools.wraps(apply)
    def apply_with_casts(node: Any, *args: Any) -> Any:
        if not hasattr(node, "_amp_shim_casts"):
            return apply(node, *args)
        with casts.Only(node._amp_shim_casts):
            return apply(node, *args)

    change.replace(_torch.FunctionNode, "__init__", remember)
    change.replace(_torch.FunctionNode, "apply", apply_with_casts)


def _cast_new_hooks(change: Change) -> None:
    """Run the hooks of tensors, graph nodes and modules with the casts of their registration."""

    def registering(register: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(register)
        def wrapper(owner: Any, hook: Callable[..., Any]) -> Any:
            return register(owner, _with_casts(hook))

        return wrapper

    for name in ("register_hook", "register_post_accumulate_grad_hook"):
        change.replace(Tensor, name, registering(getattr(Tensor, name)))
    owner, name = _torch.REGISTER_NODE_HOOK
    change.replace(owner, name, staticmethod(registering(_torch.member(owner, name))))


def _with_casts(hook: Callable[..., Any]) -> Callable[..., Any]:
    if hasattr(hook, "_amp_shim_casts") or not (active := casts.active()):
        return hook

    @functools.wraps(hook)
    def wrapper(*args: Any) -> Any:
        with casts.Only(active):
            return hook(*args)

    vars(wrapper)["_amp_shim_casts"] = active
    return wrapper
