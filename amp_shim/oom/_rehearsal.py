"""Runs a pass or an update again on fake tensors, which have sizes and no memory.

The failure only shows how far the program got. This shows how much it would have needed.
torch's fake tensors and dispatch modes are private, so any error here just means no estimate.
"""

import contextlib
import io
import logging
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from amp_shim._scaling import pairs
from amp_shim.oom._failure import Call
from amp_shim.oom._tensors import tensors_in

_TIME_LIMIT_SECONDS = 30


@dataclass(frozen=True)
class Demand:
    """Bytes needed at each moment of a step: those fixed, and those that grow with the batch."""

    moments: list[tuple[int, int]]

    def peak(self, factor: int = 1) -> float:
        """The most needed at once, with the batch divided by ``factor``."""
        return max(fixed + growing / factor for fixed, growing in self.moments)

    def plus(self, growing: int) -> "Demand":
        return Demand([(fixed, own + growing) for fixed, own in self.moments])


@dataclass(frozen=True)
class Update:
    """Bytes that an optimizer needs: its state, and temporaries during ``step``."""

    state: int
    temporaries: int


class _Ledger(TorchDispatchMode):
    """Records the bytes alive after each operator, apart from those of ``given`` tensors."""

    def __init__(self, weights: list[Tensor], given: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.moments = [(0, 0)]
        self.in_backward = False
        self._deadline = time.monotonic() + _TIME_LIMIT_SECONDS
        self._weight_shapes = {tuple(sorted(weight.shape)) for weight in weights}
        self._bytes = {True: 0, False: 0}
        # For each live storage, whether its size is independent of the batch.
        self._is_fixed = {id(tensor.untyped_storage()): False for tensor in given}
        self._is_fixed.update((id(weight.untyped_storage()), True) for weight in weights)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("The other ranks are not rehearsing.")
        if time.monotonic() > self._deadline:
            raise TimeoutError
        result = func(*args, **(kwargs or {}))
        if not func.is_view and (outputs := tensors_in(result)):
            inputs = tensors_in((args, kwargs))
            for output in outputs:
                fixed = self._is_weight_copy(output, inputs) or self._is_weight_gradient(output)
                self._enter(output, fixed)
            self.moments.append((self._bytes[True], self._bytes[False]))
        return result

    def _is_weight_copy(self, output: Tensor, inputs: list[Tensor]) -> bool:
        """Made from weights alone, as a cast is, and not by repeating them for each example."""
        sources = [tensor.untyped_storage() for tensor in inputs]
        if not sources or not all(self._is_fixed.get(id(source)) for source in sources):
            return False
        # Twice, to allow for a cast from half to float32.
        return _upper_bound(output.untyped_storage().nbytes()) <= 2 * sum(
            _upper_bound(source.nbytes()) for source in sources
        )

    def _is_weight_gradient(self, tensor: Tensor) -> bool:
        shape = tuple(sorted(map(_upper_bound, tensor.shape)))
        return self.in_backward and shape in self._weight_shapes

    def _enter(self, tensor: Tensor, fixed: bool) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._is_fixed:
            size = _upper_bound(storage.nbytes())
            self._is_fixed[id(storage)] = fixed
            self._bytes[fixed] += size
            weakref.finalize(storage, self._leave, id(storage), size)

    def _leave(self, key: int, size: int) -> None:
        self._bytes[self._is_fixed.pop(key)] -= size


def _upper_bound(size: Any) -> int:
    """A size that depends on data, as after ``x[mask]``, is taken at its largest."""
    if isinstance(size, int):
        return size
    return int(size.node.shape_env.bound_sympy(size.node.expr).upper)


@contextlib.contextmanager
def _faking() -> Iterator[None]:
    """Make new tensors fake, and keep whatever the program's code says off the screen."""
    previous, sink = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with (
            contextlib.redirect_stdout(sink),
            contextlib.redirect_stderr(sink),
            FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()),
        ):
            yield
    finally:
        logging.disable(previous)


def _fake(real: Tensor) -> Tensor:
    fake = torch.empty(real.shape, dtype=real.dtype, device=real.device)
    return fake.requires_grad_(real.requires_grad)


def rehearse_pass(call: Call, training: bool, autocast: torch.autocast) -> Demand | None:
    """What the call needs, with a loss and backward if ``training``. Gradients are not counted."""
    module = getattr(call.module, "_orig_mod", call.module)  # Not torch.compile's wrapper.
    named = [*module.named_parameters(), *module.named_buffers()]
    try:
        with _faking(), torch.set_grad_enabled(training):
            weights = {name: _fake_weight(tensor) for name, tensor in named}
            args, kwargs = tree_map_only(Tensor, _fake_input, (call.args, call.kwargs))
            with _Ledger(list(weights.values()), tensors_in((args, kwargs))) as ledger:
                with autocast:
                    outputs = torch.func.functional_call(module, weights, args, kwargs)
                if training:
                    loss = _loss(tensors_in(outputs))
                    ledger.in_backward = True
                    loss.backward()
    except Exception:
        return None
    return Demand(ledger.moments)


def _fake_weight(real: Tensor) -> Tensor:
    fake = _fake(real)
    if fake.requires_grad:  # Gradients are budgeted for separately, so each goes once it is made.
        fake.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    return fake


def _fake_input(real: Tensor) -> Tensor:
    # A copy, because a module may write to its input in place, and may not to a leaf.
    return _fake(real).clone()


def _loss(outputs: list[Tensor]) -> Tensor:
    """The model's own loss if it returns one, and otherwise one that costs as much as most do."""
    tracked = [output for output in outputs if output.requires_grad]
    scalars = [output for output in tracked if output.dim() == 0]
    terms = scalars or [output.float().square().mean() for output in tracked]
    return torch.stack([term.float() for term in terms]).sum()


def rehearse_update(optimizer: Optimizer, device: torch.device) -> Update | None:
    """What a first ``step`` allocates, found by stepping a stand-in with fake parameters."""
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), state=defaultdict(dict))
    with _faking():
        stand_in.param_groups = [_fake_group(group, device) for group in optimizer.param_groups]
        params = [param for group in stand_in.param_groups for param in group["params"]]
        # An optimizer that branches on values stops early, usually with some state made.
        ledger = _Ledger(params, tensors_in([param.grad for param in params]))
        finished = False
        with contextlib.suppress(Exception), ledger, torch.no_grad():
            # Unwrapped, so that the program's step hooks do not run.
            step = type(optimizer).step
            getattr(step, "__wrapped__", step)(stand_in)
            finished = True

    state = sum(tensor.nbytes for tensor in tensors_in(list(stand_in.state.values())))
    if finished:
        return Update(state, max(0, round(Demand(ledger.moments).peak()) - state))
    reached = sum(param.nbytes for param in params if stand_in.state.get(param))
    return Update(state * sum(p.nbytes for p in params) // reached, 0) if reached else None


def _fake_group(group: dict[str, Any], device: torch.device) -> dict[str, Any]:
    real = [p for p in pairs.updated(group["params"]) if p.requires_grad and p.device == device]
    copy = {**group, "params": [_fake(param) for param in real]}
    for param in copy["params"]:
        param.grad = torch.empty_like(param)
    if device.type == "cuda" and group.get("foreach", False) is None and not group.get("fused"):
        copy["foreach"] = True  # What torch chooses for real CUDA tensors, but not for fake ones.
    return copy
