"""Checks of the models and optimizers that ``initialize`` is given. They change nothing."""

import itertools
from typing import Any

import torch
from torch import nn

from amp_shim import _model
from amp_shim._policy import Policy
from amp_shim._scaling.optimizer import can_take_masters, find_stash, is_optimizer, unwrapped
from amp_shim._state import _amp_state


def checked_optimizers(optimizers: Any, policy: Policy) -> list[Any]:
    if optimizers is None:
        return []
    listed = optimizers if isinstance(optimizers, list) else [optimizers]
    for index, optimizer in enumerate(listed):
        # By name, because many projects carry their own copy of this class.
        if any(kind.__name__ == "FP16_Optimizer" for kind in type(optimizer).__mro__):
            raise RuntimeError(
                "An FP16_Optimizer does its own loss scaling. Pass amp.initialize the optimizer "
                "that it wraps, with opt_level='O2'."
            )
        if not is_optimizer(optimizer):
            raise TypeError(
                "optimizers must be either a single optimizer or a list of optimizers, "
                f"but got {type(optimizer).__name__}."
            )
        if find_stash(optimizer) or any(optimizer is o for o in listed[:index]):
            raise RuntimeError(
                "A given optimizer should only be passed through amp.initialize once. "
                "To start over, make a new one."
            )
        if policy.master_weights and not can_take_masters(optimizer):
            raise RuntimeError(
                f"{type(optimizer).__name__} cannot use master weights, because the optimizer "
                "inside it keeps its own list of parameters. Use opt_level='O1'."
            )
    return listed


def checked_models(models: Any, dtype: torch.dtype) -> list[nn.Module]:
    listed = models if isinstance(models, list) else [models]
    for model in listed:
        if not isinstance(model, nn.Module):
            raise TypeError(
                "models must be either a single model or a list of models, "
                f"but got {type(model).__name__}."
            )
        if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            raise RuntimeError(
                f"The model is already wrapped in {type(model).__name__}. Call amp.initialize "
                "first, and wrap the model that it returns."
            )
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            half = tensor.dtype in (torch.float16, dtype)
            if half and not _amp_state.allow_incoming_model_not_fp32:
                raise RuntimeError(
                    f"'{name}' is already {tensor.dtype}, but amp.initialize takes a float32 "
                    "model at every opt level. Drop the call to .half(); or, if the model has "
                    "been through amp.initialize before, call .float() on it first."
                )
    return listed


def refuse_stray_masters(models: list[nn.Module], optimizers: list[Any]) -> None:
    """An optimizer that was pickled with its masters in it has lost their link to the model."""
    groups = (group for optimizer in optimizers for group in unwrapped(optimizer).param_groups)
    held = {param for group in groups for param in group["params"]}
    strays = held.difference(*(model.parameters() for model in models))
    weights = (
        weight for model in filter(_model.was_halved, models) for weight in model.parameters()
    )
    left_out = {weight.shape for weight in weights if weight.requires_grad and weight not in held}
    if any(param.shape in left_out for param in strays):
        raise RuntimeError(
            "This optimizer holds the master weights of an earlier amp.initialize instead of the "
            "model's parameters, so it would not train the model. Make a new optimizer from "
            "model.parameters(), and call new.load_state_dict(old.state_dict())."
        )
