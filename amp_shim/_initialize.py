"""``amp.initialize``, and ``amp.reset``, which undoes its effect on the process."""

import itertools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from amp_shim import _casts, _distributed, _handle, _masters, _model, _optimizer, _policy, oom
from amp_shim._policy import Policy
from amp_shim._scaler import LossScaler
from amp_shim._stall import StallWatch
from amp_shim._state import _amp_state


def initialize(
    models: nn.Module | list[Any],
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
    *,
    dtype: torch.dtype = torch.float16,
) -> Any:
    """Set models and optimizers up for mixed precision, in place.

    Call it once the models are on their device, and before wrapping them in DataParallel or
    DistributedDataParallel. An override that is None takes the opt level's default.

    Args:
        models: A module or a list of modules, in float32.
        optimizers: An optimizer or a list of optimizers. Leave it out for inference.
        enabled: If false, amp's functions do nothing.
        opt_level: ``"O0"`` for float32, ``"O1"`` for autocast, ``"O2"`` for a half-precision
            model with float32 master weights, or ``"O3"`` for pure half precision.
        cast_model_type: Override: the dtype of the models' weights and inputs.
        patch_torch_functions: Override: whether ops are cast. Only O1 may have it on.
        keep_batchnorm_fp32: Override: leave batch norm layers in float32.
        master_weights: Override: have the optimizers update float32 copies of the weights.
        loss_scale: Override: ``"dynamic"``, or a fixed scale, which never skips a step.
        cast_model_outputs: The dtype to which the models' outputs are cast.
        num_losses: How many loss scalers to make. See ``loss_id`` in ``scale_loss``.
        verbosity: 0 silences the report of options and the overflow messages.
        min_loss_scale: The floor of a dynamic scale, by default ``2**-24``.
        max_loss_scale: The ceiling of a dynamic scale.
        dtype: What "half precision" means: ``torch.float16``, or ``torch.bfloat16``, with which
            the loss is not scaled by default. apex had no such argument.

    Returns:
        ``models`` if there is no optimizer, and otherwise ``(models, optimizers)``.
    """
    returned = models if optimizers is None else (models, optimizers)
    if not enabled:
        _publish(Policy(), [], [], verbosity)
        oom.watch()
        return returned

    defaults = _policy.defaults(opt_level, dtype)
    policy = _policy.override(
        defaults,
        cast_model_type=cast_model_type,
        patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
        loss_scale=loss_scale,
    )
    if not torch.backends.cudnn.enabled:
        raise RuntimeError("Amp requires torch.backends.cudnn.enabled = True. Leave cuDNN on.")
    optimizer_list = _checked_optimizers(optimizers, policy)
    model_list = _checked_models(models, dtype)
    scalers = [
        LossScaler(loss_id, policy.loss_scale, min_loss_scale, max_loss_scale)
        for loss_id in range(num_losses)
    ]

    # Nothing has been changed up to here, so a refused call can be corrected and repeated.
    _publish(policy, scalers, model_list, verbosity)
    if _distributed.is_first_rank():
        _amp_state.say(_policy.describe(defaults, policy))
    _convert(model_list, optimizer_list, policy, cast_model_outputs)
    _distributed.watch(model_list)
    oom.watch(model_list, optimizer_list)
    if policy.patch_torch_functions:
        _handle.activate(_device_types(model_list), dtype, verbose=verbosity == 2)
    elif _casts.device_types():
        warnings.warn(
            f"The O1 casts of an earlier amp.initialize stay on at {opt_level}, as in apex. "
            "Call amp.reset() first to turn them off.",
            stacklevel=2,
        )
    return returned


def reset() -> None:
    """Undo everything that amp has done to the process: casts, registered functions, scalers.

    Models and optimizers stay as ``initialize`` left them. apex had no such function.
    """
    _handle.deactivate()
    _masters.unwatch_zero_grad()
    _distributed.unwatch()
    oom.unwatch()
    _amp_state.clear()


def _publish(
    policy: Policy, scalers: list[LossScaler], models: list[nn.Module], verbosity: int
) -> None:
    _amp_state.opt_properties = policy
    _amp_state.loss_scalers = scalers
    _amp_state.stall_watch = StallWatch(models)
    _amp_state.verbosity = verbosity


def _convert(
    models: list[nn.Module], optimizers: list[Any], policy: Policy, outputs: torch.dtype | None
) -> None:
    originals: dict[int, Tensor] = {}
    if policy.master_weights:
        _masters.watch_zero_grad()
        originals = {id(param): param.detach() for model in models for param in model.parameters()}
    dtype = policy.cast_model_type or None
    for model in models:
        if dtype is not None:
            _model.cast_weights(model, dtype, bool(policy.keep_batchnorm_fp32))
        _model.cast_forward(model, dtype, outputs)
    for optimizer in optimizers:
        inner = _optimizer.attach(optimizer, bool(policy.master_weights), originals).optimizer
        if dtype is not None and inner.state:
            # Loading casts the state to the dtype of each parameter, by the optimizer's own rules.
            inner.load_state_dict(inner.state_dict())


def _device_types(models: list[nn.Module]) -> set[str]:
    """Where to cast. Beside an accelerator the CPU is left alone, since it prepares the data."""
    found = {
        tensor.device.type
        for model in models
        for tensor in itertools.chain(model.parameters(), model.buffers())
    }
    accelerators = set(filter(torch.amp.is_autocast_available, found - {"cpu"}))
    return accelerators or found & {"cpu"} or {_handle.default_device_type()}


def _checked_optimizers(optimizers: Any, policy: Policy) -> list[Any]:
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
        if not _optimizer.is_optimizer(optimizer):
            raise TypeError(
                "optimizers must be either a single optimizer or a list of optimizers, "
                f"but got {type(optimizer).__name__}."
            )
        if _optimizer.find_stash(optimizer) or any(optimizer is o for o in listed[:index]):
            raise RuntimeError(
                "A given optimizer should only be passed through amp.initialize once. "
                "To start over, make a new one."
            )
        if policy.master_weights and not _optimizer.can_take_masters(optimizer):
            raise RuntimeError(
                f"{type(optimizer).__name__} cannot use master weights, because the optimizer "
                "inside it keeps its own list of parameters. Use opt_level='O1'."
            )
    return listed


def _checked_models(models: Any, dtype: torch.dtype) -> list[nn.Module]:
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
