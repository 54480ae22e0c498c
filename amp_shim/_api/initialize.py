"""``amp.initialize``, and ``amp.reset``, which undoes its effect on the process."""

import itertools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from amp_shim import _autocast, _model, _policy, _process, oom
from amp_shim._api import arguments, handle
from amp_shim._autocast import casts
from amp_shim._policy import Policy
from amp_shim._scaling import distributed, modules
from amp_shim._scaling.optimizer import attach
from amp_shim._scaling.scaler import LossScaler
from amp_shim._scaling.stall import StallWatch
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
    optimizer_list = arguments.checked_optimizers(optimizers, policy)
    model_list = arguments.checked_models(models, dtype)
    arguments.refuse_stray_masters(model_list, optimizer_list)
    scalers = [
        LossScaler(loss_id, policy.loss_scale, min_loss_scale, max_loss_scale)
        for loss_id in range(num_losses)
    ]

    # Nothing has been changed up to here, so a refused call can be corrected and repeated.
    _publish(policy, scalers, model_list, verbosity)
    if distributed.is_first_rank():
        _amp_state.say(_policy.describe(defaults, policy))
    _convert(model_list, optimizer_list, policy, cast_model_outputs)
    distributed.watch(model_list)
    oom.watch(model_list, optimizer_list)
    if policy.patch_torch_functions:
        params = (param for model in model_list for param in model.parameters())
        handle.activate(_device_types(model_list), dtype, verbosity == 2, params)
    elif casts.device_types():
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
    _process.reset()
    _autocast.deactivate()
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
        modules.watch(models)
        originals = {id(param): param.detach() for model in models for param in model.parameters()}
    dtype = policy.cast_model_type or None
    for model in models:
        if dtype is not None:
            _model.cast_weights(model, dtype, bool(policy.keep_batchnorm_fp32))
        _model.cast_forward(model, dtype, outputs)
    for optimizer in optimizers:
        inner = attach(optimizer, bool(policy.master_weights), originals).optimizer
        if dtype is not None and inner.state and not policy.master_weights:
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
    return accelerators or found & {"cpu"} or {handle.default_device_type()}
