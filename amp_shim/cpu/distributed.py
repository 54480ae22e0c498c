"""Several processes, each with its GPU: gloo for nccl, and no ``device_ids``."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from amp_shim._process import Change
from amp_shim.cpu import gpu, private
from amp_shim.parallel import sync_batchnorm


def install(change: Change) -> None:
    # DataParallel already calls its module directly where torch sees no GPU.
    change.replace(nn.parallel, "data_parallel", _data_parallel)
    if not dist.is_available():
        return
    for name in ("init_process_group", "new_group", "barrier"):
        function = _without_gpus(getattr(dist, name))
        for module in (dist, dist.distributed_c10d):
            change.replace(module, name, function)
    gpu.show(dist, {"is_nccl_available": lambda: True})
    ddp = nn.parallel.DistributedDataParallel
    change.replace(ddp, "__init__", _without_gpus(ddp.__init__))
    change.replace(ddp, private.CHECK_SYNC_BATCH_NORM, lambda *_: None)

    forward = nn.SyncBatchNorm.forward

    def synchronised(layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        if layer.training and dist.is_initialized():
            return sync_batchnorm.synchronise_on_cpu(layer, input)
        return forward(layer, input)

    change.replace(nn.SyncBatchNorm, "forward", synchronised)


def _without_gpus(function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        for name in ("device_id", "device_ids", "output_device", "pg_options"):
            call.arguments.pop(name, None)
        if "nccl" in str(call.arguments.get("backend")).lower():
            call.arguments["backend"] = "gloo"
        return function(*call.args, **call.kwargs)

    return wrapper


def _data_parallel(
    module: nn.Module,
    inputs: Any,
    device_ids: object = None,
    output_device: object = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    return module(*inputs, **module_kwargs or {})
