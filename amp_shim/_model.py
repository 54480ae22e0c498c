"""What ``initialize`` does to a model.

A pickled model refers to ``CastForward``, ``widen_state_dict`` and ``follow_casts`` by name. They
must stay importable from here, and ``CastForward`` must keep its attributes.
"""

import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp_shim import _casts, _torch
from amp_shim._containers import map_items
from amp_shim._policy import LOW_PRECISION


def cast_weights(model: nn.Module, dtype: torch.dtype, keep_batchnorm: bool) -> None:
    """Cast parameters and buffers, keeping their identity, and with it any tying."""
    for module in model.modules():
        if keep_batchnorm and isinstance(module, _torch.BatchNorm):
            continue
        for tensor in itertools.chain(module.parameters(False), module.buffers(False)):
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype)
                if tensor.is_leaf and tensor.grad is not None:
                    tensor.grad.data = tensor.grad.data.to(dtype)
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    if dtype in LOW_PRECISION:
        for module in model.modules():
            _torch.ensure_state_dict_hook(module, widen_state_dict)


def widen_state_dict(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Save float32, so that a checkpoint loads at any opt level."""
    for key, value in state.items():
        # A Parameter is there because of keep_vars=True, which asks for the object itself.
        plain = isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
        if plain and value.dtype in LOW_PRECISION and key.startswith(prefix):
            state[key] = value.float()


def reach_running_threads(model: nn.Module) -> None:
    """Let the O1 casts reach a thread that is older than they are, when it calls ``model``."""
    if not isinstance(model, torch.jit.ScriptModule):  # These take no hooks.
        _torch.ensure_forward_pre_hook(model, follow_casts)


def follow_casts(module: nn.Module, args: object) -> None:
    _casts.follow()


class CastForward:
    """Stands in for a model's ``forward``, and casts its inputs and outputs.

    Hooks would miss a direct call of ``model.forward``. A closure would not pickle, and a deep
    copy of the model would go on running the original's weights.
    """

    def __init__(self, model: nn.Module, inputs: torch.dtype | None, outputs: torch.dtype) -> None:
        forward = model.forward
        self.model = model
        self.forward: Callable[..., Any] = (
            forward.forward if isinstance(forward, CastForward) else forward
        )
        self.inputs = inputs
        self.outputs = outputs

    def install(self) -> None:
        vars(self.model).update({"forward": self, _torch.REPLICATE: self.replicate})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.inputs is not None:
            args, kwargs = _cast(args, self.inputs), _cast(kwargs, self.inputs)
        return _cast(self.forward(*args, **kwargs), self.outputs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers read this to learn which columns of a batch the model takes."""
        return inspect.signature(self.forward)

    def replicate(self) -> nn.Module:
        """Make a DataParallel replica whose ``forward`` runs the replica, not the original."""
        replica: nn.Module = getattr(type(self.model), _torch.REPLICATE)(self.model)
        forward = self.forward
        if inspect.ismethod(forward) and forward.__self__ is self.model:
            forward = types.MethodType(forward.__func__, replica)
        vars(replica)["forward"] = forward
        CastForward(replica, self.inputs, self.outputs).install()
        return replica


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if callable(getattr(value, "to", None)):  # A PackedSequence, or a script's own batch class.
        return value.to(dtype)
    return map_items(lambda item: _cast(item, dtype), value)
