"""What ``initialize`` does to a model.

A pickled model refers to ``CastForward`` and ``widen_state_dict`` by name. They must stay
importable from here, and ``CastForward`` must keep its attributes.
"""

import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp_shim import _torch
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


def cast_forward(model: nn.Module, inputs: torch.dtype | None, outputs: torch.dtype | None) -> None:
    """Cast what ``model.forward`` takes and returns, in place of any earlier such casts."""
    if isinstance(earlier := vars(model).get("forward"), CastForward):
        earlier.uninstall()
    if inputs is not None or outputs is not None:
        CastForward(model, inputs, outputs or torch.float32).install()


def was_halved(model: nn.Module) -> bool:
    """Whether an earlier ``initialize`` cast this model to half precision."""
    forward = vars(model).get("forward")
    return isinstance(forward, CastForward) and forward.inputs in LOW_PRECISION


class CastForward:
    """Stands in for a model's ``forward``, and casts its inputs and outputs.

    Hooks would miss a direct call of ``model.forward``. A closure would not pickle, and a deep
    copy of the model would go on running the original's weights.
    """

    def __init__(self, model: nn.Module, inputs: torch.dtype | None, outputs: torch.dtype) -> None:
        self.model = model
        self.inputs = inputs
        self.outputs = outputs
        # Set if the instance has a `forward` of its own, as scripted and compiled modules do.
        self.shadowed: Callable[..., Any] | None = (
            model.forward
            if isinstance(model, torch.jit.ScriptModule)
            else vars(model).get("forward")
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.inputs is not None:
            args, kwargs = _cast(args, self.inputs), _cast(kwargs, self.inputs)
        if self.shadowed is None:
            return _cast(type(self.model).forward(self.model, *args, **kwargs), self.outputs)
        return _cast(self.shadowed(*args, **kwargs), self.outputs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers read this to learn which columns of a batch the model takes."""
        return inspect.signature(self.shadowed or type(self.model).forward.__get__(self.model))

    def install(self) -> None:
        vars(self.model).update({"forward": self, _torch.REPLICATE: self.replicate})

    def uninstall(self) -> None:
        del vars(self.model)["forward"], vars(self.model)[_torch.REPLICATE]
        if self.shadowed is not None:
            vars(self.model)["forward"] = self.shadowed

    def replicate(self) -> nn.Module:
        """Make a DataParallel replica whose ``forward`` runs the replica, not the original."""
        replica: nn.Module = getattr(type(self.model), _torch.REPLICATE)(self.model)
        twin = _ReplicaForward(replica, self.inputs, self.outputs)
        twin.shadowed = self.shadowed
        twin.install()
        return replica


class _ReplicaForward(CastForward):
    """Holds its replica weakly. A cycle would keep each pass's copy of the weights alive."""

    @property
    def model(self) -> nn.Module:
        replica = self._replica()
        if replica is None:
            raise ReferenceError("This forward belongs to a DataParallel replica that is gone.")
        return replica

    @model.setter
    def model(self, replica: nn.Module) -> None:
        self._replica = weakref.ref(replica)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if callable(getattr(value, "to", None)):  # A PackedSequence, or a script's own batch class.
        return value.to(dtype)
    return map_items(lambda item: _cast(item, dtype), value)
