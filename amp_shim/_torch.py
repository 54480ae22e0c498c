"""Every private PyTorch name that the core relies on, each with the reason.

When a PyTorch release breaks the shim, look here first. A name that has gone stops only the
feature that uses it, with an error that says so.
"""

import inspect
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

TESTED = "2.4 to 2.14"


class _Gone:
    """Stands for a name that this release lacks. Any use of it raises."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _fail(self, *_: object, **__: object) -> NoReturn:
        # Not an ImportError, which many scripts answer by training in float32.
        raise RuntimeError(
            f"amp_shim needs {self._name}, which PyTorch {torch.__version__} does not have. "
            f"It works with PyTorch {TESTED}: install one of those, or a newer amp-shim."
        )

    __call__ = __getattr__ = __instancecheck__ = _fail


def private(name: str) -> Any:
    """The object with this dotted name."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return _Gone(name)


def member(owner: Any, name: str) -> Any:
    """An attribute of torch's that is about to be wrapped or called."""
    if not hasattr(owner, name):
        _Gone(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")()
    return getattr(owner, name)


def _attribute(name: str) -> Callable[[Tensor], Any]:
    return operator.attrgetter(name) if hasattr(Tensor, name) else _Gone(f"torch.Tensor.{name}")


# The only base that all batch norms share, SyncBatchNorm and third-party ones included.
BatchNorm = private("torch.nn.modules.batchnorm._BatchNorm")

# The multi-tensor kernels have no public names. One launch replaces one for each parameter.
foreach_copy_ = private("torch._foreach_copy_")
foreach_mul_ = private("torch._foreach_mul_")
foreach_norm = private("torch._foreach_norm")
# GradScaler's kernel. It multiplies, and notes whether an entry was not finite before.
foreach_check_and_mul_ = private("torch._amp_foreach_non_finite_check_and_unscale_")

# `Tensor.backward`, `autograd.backward` and `autograd.grad` all end in this function. Wrapping
# the public three instead would miss a script's `from torch.autograd import grad`.
BACKWARD_ENGINE = [
    (torch.autograd, "_engine_run_backward"),
    (torch.autograd.graph, "_engine_run_backward"),
]

# The class of an `autograd.Function`'s `ctx`: made during forward, and `apply` runs backward.
FunctionNode = private("torch.autograd.function.BackwardCFunction")

# Every hook on a graph node goes through this function, and so do modules' backward hooks.
REGISTER_NODE_HOOK = (torch.autograd.Function, "_register_hook")

# What iterating over a DataLoader gives. Without workers, its `__next__` runs the data set.
LoaderIterator = private("torch.utils.data.dataloader._BaseDataLoaderIter")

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
never_compiled: Callable[[Any], Any] = private("torch._compile._disable_dynamo")

# DataParallel calls this method to make the shallow copy of a module that runs on each GPU.
REPLICATE = "_replicate_for_data_parallel"

# TorchScript's own autocast pass, and its optimizer, whose public switch warns. Each returns the
# setting that it replaces.
set_script_fusion: Callable[[Any], Any] = private("torch._C._jit_set_fusion_strategy")
set_script_autocast: Callable[[bool], bool] = private("torch._C._jit_set_autocast_mode")

# The value of a compiler setting that holds in every thread. An assigned one holds in one only.
FORCED_VALUE = "env_value_force"

# A view of a sparse tensor's values. The public `values()` refuses uncoalesced tensors.
sparse_values: Callable[[Tensor], Tensor] = private("torch.Tensor._values")

# A counter that rises with each in-place write, except one made through `.data`.
version: Callable[[Tensor], int] = _attribute("_version")

# Removes a library's kernels now. The public way is to wait for the garbage collector.
destroy_library: Callable[[torch.library.Library], None] = private("torch.library.Library._destroy")

_base = _attribute("_base")
_backward_hooks = _attribute("_backward_hooks"), _attribute("_post_accumulate_grad_hooks")
_graph_task = private("torch._C._current_graph_task_id")
_is_in_dispatcher = private("torch._C._dispatch_has_kernel")
_has_kernel = private("torch._C._dispatch_has_kernel_for_dispatch_key")
_is_tracing = private("torch._C._is_tracing")
_is_transforming = private("torch._C._are_functorch_transforms_active")


def is_torch_function(node: Any) -> bool:
    """Whether PyTorch itself defines the ``autograd.Function`` behind ``node``."""
    function: type = member(node, "_forward_cls")
    return function.__module__.startswith("torch.")


def in_backward() -> bool:
    """Whether autograd is running this thread's code, which no public function tells."""
    return bool(_graph_task() != -1)


def versions(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(version, tensors))


def mark_stepped(optimizer: Any) -> None:
    """Keep LR schedulers from taking a skipped step for a missing ``optimizer.step()``."""
    optimizer._opt_called = True


def ensure_state_dict_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Register ``hook`` unless it is there. The public method is newer than PyTorch 2.4."""
    if hook not in member(module, "_state_dict_hooks").values():
        # Through the base class, because scripted modules block the method yet run the hooks.
        member(nn.Module, "_register_state_dict_hook")(module, hook)


def in_autocast_block() -> bool:
    """Whether a ``torch.autocast`` block is open. The depth can only be read by changing it."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def overloads(name: str) -> list[Any]:
    """The dispatcher's overloads of an aten op. ``torch.ops`` also lists TorchScript's own."""
    if (packet := getattr(torch.ops.aten, name, None)) is None:
        return []  # Releases add and drop ops, and one that is not there needs no cast.
    ops = [getattr(packet, overload) for overload in packet.overloads()]
    return [op for op in ops if _is_in_dispatcher(op.name())]


def has_kernel(op: Any, key: str) -> bool:
    return bool(_has_kernel(op.name(), key))


def tensor_arguments(op: Any) -> int:
    return sum("Tensor" in str(argument.type) for argument in member(op, "_schema").arguments)


def is_compiled(function: object) -> bool:
    """Whether ``function`` is an op of PyTorch's, of an extension's or in TorchScript."""
    kinds = type(torch.ops.aten.mm), type(torch.ops.aten.mm.default), torch.jit.ScriptFunction
    return (
        inspect.isbuiltin(function)
        or inspect.ismethoddescriptor(function)
        or isinstance(function, kinds)
    )


def script_as(wrapper: Any, original: Any) -> Callable[[], object]:
    """Have TorchScript compile ``original`` for ``wrapper``. Returns a way to undo this."""
    wrapper.__prepare_scriptable__ = lambda: original
    builtins = private("torch.jit._builtins._get_builtin_table")()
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
        private("torch._dynamo.trace_rules.get_tensor_method")()


def graph_cache_settings() -> list[Any]:
    """The switches of the compiler's caches of traced graphs. PyTorch 2.4 has them off."""
    settings = private("torch._functorch.config._config")
    found = map(settings.get, ("enable_autograd_cache", "enable_remote_autograd_cache"))
    return [setting for setting in found if hasattr(setting, FORCED_VALUE)]


def is_tracing() -> bool:
    """Whether ops are being recorded or transformed, so that they must not share memory."""
    return bool(torch.compiler.is_compiling() or _is_tracing() or _is_transforming())


def base(tensor: Tensor) -> Tensor:
    """The tensor that a view was taken from, or ``tensor`` itself."""
    found: Tensor | None = _base(tensor)
    return tensor if found is None else found


def set_data(param: Tensor, values: Tensor) -> None:
    """Change what a parameter holds and keep its identity, as ``Module.to`` does."""
    if member(torch, "_has_compatible_shallow_copy_type")(param, values):
        param.data = values
    else:
        torch.utils.swap_tensors(param, nn.Parameter(values, param.requires_grad))


def storage(reference: StorageWeakRef) -> torch.UntypedStorage | None:
    """The memory behind a weak reference, unless it has been freed."""
    found: torch.UntypedStorage | None = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
    return found


def backward_hooks(tensor: Tensor) -> list[dict[int, Callable[..., Any]]]:
    """The hooks that a tensor has been given, which no public function lists."""
    return [hooks for get in _backward_hooks if (hooks := get(tensor))]


def after_backward(callback: Callable[[], None]) -> None:
    """Run ``callback`` when the running backward pass ends. torch's DDP does the same."""
    member(torch.autograd.Variable, "_execution_engine").queue_callback(callback)
