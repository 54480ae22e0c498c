"""One call of a block under torch's checkpointing, made safe to run twice."""

import contextvars
import copy
import functools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from amp_shim.memory import _guard, _private
from amp_shim.memory._arguments import Arguments, Copies
from amp_shim.memory._obstacles import obstacle
from amp_shim.memory._reach import Reach
from amp_shim.memory._snapshot import Snapshot

# TorchScript profiles a function's first calls, and saves and rounds otherwise after them.
_WARM_UP_CALLS = 2
_script_calls: Counter[Hashable] = Counter()


class RecomputationError(RuntimeError):
    """A block did not repeat its first run, so its gradients would be wrong."""


class LeaveAlone(Exception):
    """This call must run as it is. Its argument, if it has one, is the reason to tell."""


class Recomputation:
    def __init__(
        self,
        name: str,
        block: nn.Module,
        call: Callable[..., Any],
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        copies: Copies,
    ) -> None:
        """``call`` takes the block and its arguments. Raises ``LeaveAlone``."""
        try:
            self._arguments = Arguments(*arguments, copies)
        except (TypeError, AttributeError, NotImplementedError, copy.Error) as error:
            raise LeaveAlone(f"its arguments cannot be copied ({type(error).__name__})") from None
        if not self._arguments.tensors:  # As when torch.fx traces it.
            raise LeaveAlone
        reach = Reach(block, self._arguments.frozen, _private.global_forward_hooks())
        if reason := obstacle(block, reach):
            raise LeaveAlone(reason)
        if _is_warming_up(reach, self._arguments.tensors):
            raise LeaveAlone("TorchScript is still warming up, so later passes will do better")
        self._name = f"{name} ({type(block).__name__})"
        self._block, self._call = block, call
        self._first_arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = arguments
        self._devices = {tensor.device for tensor in (*self._arguments.tensors, *reach.tensors)}
        self._snapshot = Snapshot(reach)
        self._context = contextvars.copy_context()
        self._fingerprint: list[Tensor] | None = None

    def run(self) -> Any:
        # From these, torch learns whose generators and autocast settings to restore.
        tokens = [torch.empty(0, device=each) for each in self._devices if each.type != "meta"]
        with checkpoint.set_checkpoint_early_stop(True):
            return checkpoint.checkpoint(self._run_block, *tokens, use_reentrant=False)

    def _run_block(self, *tokens: Tensor) -> Any:
        if self._first_arguments is None:
            with self._snapshot.rewound():
                return self._context.copy().run(self._run_again)
        (args, kwargs), self._first_arguments = self._first_arguments, None
        try:
            result = self._call(self._block, *args, **kwargs)
        finally:
            self._snapshot.trim()
            self._arguments.trim(self._snapshot.names_data)
        self._fingerprint = _guard.fingerprint(result)
        _save_last_tensor()
        return result

    def _run_again(self) -> None:
        if self._snapshot.is_stale():
            _fail(self._name, "a weight or a large buffer has been changed in place")
        args, kwargs = self._arguments.restore()
        if self._fingerprint is None:  # The block itself is taking a gradient.
            self._call(self._block, *args, **kwargs)
            return
        try:
            result = self._call(self._block, *args, **kwargs)
        except Exception as error:
            if isinstance(error, MemoryError) or "memory" in str(error):
                raise
            _fail(self._name, "it took another path the second time", error)
        # The comparison may wait for the end of the pass, and must not keep this call's inputs.
        fail = functools.partial(_fail, self._name, "it gave another result the second time")
        _guard.compare(self._fingerprint, _guard.fingerprint(result), fail)
        _save_last_tensor()
        _fail(self._name, "it took another path the second time")


def _fail(block: str, reason: str, cause: Exception | None = None) -> NoReturn:
    raise RecomputationError(
        f"--save-memory cannot recompute {block} for the backward pass: {reason}. Its gradients "
        "would be wrong. Run without --save-memory, or keep what the block depends on unchanged "
        "between its forward and backward passes."
    ) from cause


def _save_last_tensor() -> None:
    """torch ends a second run at the last tensor that the first one saved.

    With this one last, the whole block runs and can be compared. A second run that ends earlier
    or goes on beyond it has saved other tensors than the first.
    """
    torch.zeros((), device="cpu", requires_grad=True).sin()


def _is_warming_up(reach: Reach, inputs: list[Tensor]) -> bool:
    types = tuple((tensor.device, tensor.dtype) for tensor in inputs)
    keys = [(id(script), types, torch.is_autocast_enabled()) for script in reach.scripts]
    _script_calls.update(keys)
    return any(_script_calls[key] <= _WARM_UP_CALLS for key in keys)
