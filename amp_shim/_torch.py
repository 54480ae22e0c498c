"""Every private PyTorch name that the core relies on, each with the reason.

When a PyTorch release breaks the shim, look here first.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.jit import _builtins
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data.dataloader import _BaseDataLoaderIter

# The only base that all batch norms share, SyncBatchNorm and third-party ones included.
BatchNorm = _BatchNorm

# The multi-tensor kernels have no public names. One launch replaces one for each parameter.
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm

# `Tensor.backward`, `autograd.backward` and `autograd.grad` all end in this function. Wrapping
# the public three instead would miss a script's `from torch.autograd import grad`.
BACKWARD_ENGINE = [
    (torch.autograd, "_engine_run_backward"),
    (torch.autograd.graph, "_engine_run_backward"),
]

# The class of an `autograd.Function`'s `ctx`: made during forward, and `apply` runs backward.
FunctionNode = BackwardCFunction

# Every hook on a graph node goes through this function, and so do modules' backward hooks.
REGISTER_NODE_HOOK = (torch.autograd.Function, "_register_hook")

# What iterating over a DataLoader gives. Without workers, its `__next__` runs the data set.
LoaderIterator = _BaseDataLoaderIter

# `load_state_dict` calls this method of each module. A hook would end up in the model's pickle.
LOAD_MODULE = "_load_from_state_dict"
# How that method learns of `assign=True`.
ASSIGN = "assign_to_params_buffers"

# The dispatch key under which each device type's autocast kernels are registered.
AUTOCAST_KEYS = {
    "cpu": "AutocastCPU",
    "cuda": "AutocastCUDA",
    "mps": "AutocastMPS",
    "xpu": "AutocastXPU",
}

# `torch.compiler.disable` would import the compiler along with the module that it is used in.
never_compiled: Callable[[Any], Any] = torch._compile._disable_dynamo

# DataParallel calls this method to make the shallow copy of a module that runs on each GPU.
REPLICATE = "_replicate_for_data_parallel"


def is_torch_function(node: FunctionNode) -> bool:
    """Whether PyTorch itself defines the ``autograd.Function`` behind ``node``."""
    function: type = node._forward_cls  # type: ignore[attr-defined]
    return function.__module__.startswith("torch.")


def in_backward() -> bool:
    """Whether autograd is running this thread's code, which no public function tells."""
    return torch._C._current_graph_task_id() != -1


def sparse_values(tensor: Tensor) -> Tensor:
    """A view of the stored values. The public ``values()`` refuses uncoalesced tensors."""
    return tensor._values()


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """Counters that rise with each in-place write, except one made through ``.data``."""
    return [tensor._version for tensor in tensors]


def mark_stepped(optimizer: Any) -> None:
    """Keep LR schedulers from taking a skipped step for a missing ``optimizer.step()``."""
    optimizer._opt_called = True


def ensure_state_dict_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Register ``hook`` unless it is there. The public method is newer than PyTorch 2.4."""
    if hook not in module._state_dict_hooks.values():
        # Through the base class, because scripted modules block the method yet run the hooks.
        nn.Module._register_state_dict_hook(module, hook)


def destroy_library(library: torch.library.Library) -> None:
    """Remove a library's kernels now. The public way is to wait for the garbage collector."""
    library._destroy()


def in_autocast_block() -> bool:
    """Whether a ``torch.autocast`` block is open. The depth can only be read by changing it."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def overloads(name: str) -> list[Any]:
    """The dispatcher's overloads of an aten op. ``torch.ops`` also lists TorchScript's own."""
    if (packet := getattr(torch.ops.aten, name, None)) is None:
        return []  # Releases add and drop ops, and one that is not there needs no cast.
    ops = [getattr(packet, overload) for overload in packet.overloads()]
    return [op for op in ops if torch._C._dispatch_has_kernel(op.name())]


def has_kernel(op: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def tensor_arguments(op: Any) -> int:
    return sum("Tensor" in str(argument.type) for argument in op._schema.arguments)


def is_compiled(function: object) -> bool:
    """Whether ``function`` is an op of PyTorch's, of an extension's or in TorchScript."""
    kinds = (torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch.jit.ScriptFunction)
    return (
        inspect.isbuiltin(function)
        or inspect.ismethoddescriptor(function)
        or isinstance(function, kinds)
    )


def script_as(wrapper: Any, original: Any) -> Callable[[], object]:
    """Have TorchScript compile ``original`` for ``wrapper``. Returns a way to undo this."""
    wrapper.__prepare_scriptable__ = lambda: original
    builtins = _builtins._get_builtin_table()
    if id(original) in builtins:
        builtins[id(wrapper)] = builtins[id(original)]
    return lambda: builtins.pop(id(wrapper), None)


def keep_compilable(original: Callable[..., Any]) -> None:
    """The compiler looks torch's functions up by name once, and may have found a wrapper then."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.allow_in_graph(original)


def keep_methods_compilable() -> None:
    """The compiler lists ``Tensor``'s methods once, and would miss those wrapped by then."""
    if "torch._dynamo" in sys.modules:
        torch._dynamo.trace_rules.get_tensor_method()


def is_tracing() -> bool:
    """Whether ops are being recorded or transformed, so that they must not share memory."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def base(tensor: Tensor) -> Tensor:
    """The tensor that a view was taken from, or ``tensor`` itself."""
    return tensor if tensor._base is None else tensor._base


def set_data(param: Tensor, values: Tensor) -> None:
    """Change what a parameter holds and keep its identity, as ``Module.to`` does."""
    if torch._has_compatible_shallow_copy_type(param, values):
        param.data = values
    else:
        torch.utils.swap_tensors(param, nn.Parameter(values, param.requires_grad))


def storage(reference: StorageWeakRef) -> torch.UntypedStorage | None:
    """The memory behind a weak reference, unless it has been freed."""
    found: torch.UntypedStorage | None = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
    return found


def backward_hooks(tensor: Tensor) -> list[dict[int, Callable[..., Any]]]:
    """The hooks that a tensor has been given, which no public function lists."""
    return [
        hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks
    ]


def after_backward(callback: Callable[[], None]) -> None:
    """Run ``callback`` when the running backward pass ends. torch's DDP does the same."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
