"""Execute a function `f(x)` as torch does, and as its author meant it."""

import re
import warnings
from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

VIEW_ERROR = re.compile(r"(is a view|view was created in \w+ mode) and .*modified inplace")
IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n\n\n"


def load(source):
    namespace = {"__name__": "program"}
    exec(compile(source, "program.py", "exec"), namespace)
    return namespace["f"]


def observe(function, *, grad=True, dtype=torch.float32):
    """What `function(x)` returns, what it leaves in `x`, and the gradient of both."""
    torch.manual_seed(0)
    leaf = torch.linspace(-1.1, 1.9, 36, dtype=dtype).reshape(6, 6).requires_grad_(grad)
    x = leaf * 1.5
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = function(x)
        outputs = [*result, x] if isinstance(result, tuple | list) else [result, x]
        total = sum((out.float() * 0.1).sin().sum() for out in outputs)
        if total.requires_grad:
            total.backward()
    return [(out.detach(), out.requires_grad) for out in outputs], leaf.grad


def raises_view_error(function):
    try:
        observe(function)
    except RuntimeError as error:
        if VIEW_ERROR.search(str(error)):
            return True
        raise
    return False


def intended(source):
    """What the author meant: what a torch would do that let every view be written."""
    copy_on_save = torch.autograd.graph.saved_tensors_hooks(lambda t: t.clone(), lambda t: t)
    by_index = mock.patch.object(torch.Tensor, "__iter__", lambda t: (t[i] for i in range(len(t))))
    with _OrdinaryViews(), _copying_functions(), copy_on_save, by_index:
        return observe(load(source))


class _OrdinaryViews(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name not in ("split", "split_with_sizes", "chunk", "unbind"):
            return func(*args, **kwargs)
        whole = args[0]
        dim = kwargs.get("dim", next(iter(args[1 if name == "unbind" else 2 :]), 0))
        if name == "unbind":
            return tuple(whole.select(dim, index) for index in range(whole.size(dim)))
        sizes = [piece.size(dim) for piece in func(*args, **kwargs)]
        return tuple(whole.narrow(dim, sum(sizes[:i]), size) for i, size in enumerate(sizes))


@contextmanager
def _copying_functions():
    apply = torch.autograd.Function.apply.__func__

    def copying(cls, *args, **kwargs):
        result = apply(cls, *args, **kwargs)
        return result.clone() if torch.is_tensor(result) else tuple(t.clone() for t in result)

    with (
        mock.patch.object(torch.autograd.Function, "apply", classmethod(copying)),
        mock.patch.object(torch.nn.Module, "register_full_backward_hook"),
    ):
        yield
