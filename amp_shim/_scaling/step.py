"""``optimizer.step()`` under amp: skipped after an overflow, and never cast."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_shim import _torch
from amp_shim._autocast import casts, weights
from amp_shim._scaling import backward
from amp_shim._scaling.scaler import LossScaler
from amp_shim._scaling.stash import Stash
from amp_shim._state import _amp_state


def run(stash: Stash, step: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the optimizer's own ``step``, unless the gradients have overflowed."""
    stash.steps += 1
    positional = bool(args) and callable(args[0])
    closure = args[0] if positional else kwargs.get("closure")
    if closure is not None and stash.masters.enabled:
        raise RuntimeError(
            "optimizer.step(closure) does not work with master weights. Call the closure and "
            "then optimizer.step(), or use opt_level='O1'."
        )
    if culprit := _prepare(stash, has_closure=closure is not None):
        return _skip(stash, culprit)
    if closure is not None and positional:
        args = (_Closure(closure, stash), *args[1:])
    elif closure is not None:
        kwargs = {**kwargs, "closure": _Closure(closure, stash)}
    try:
        with casts.Only():
            result = step(*args, **kwargs)
    except _Abandoned as abandoned:
        _skip(stash, abandoned.culprit)
        return abandoned.loss
    weights.forget()
    stash.masters.copy_to_model()
    stash.masters.end_step()
    if hasattr(_amp_state, "stall_watch"):
        _amp_state.stall_watch.stepped(stash)
    stash.skipped_in_a_row = 0
    return result


def note_inner_step(stash: Stash, *_: object) -> None:
    """An optimizer such as SAM steps the one inside it by methods of its own, unskipped."""
    overflowed, stash.overflowed_loss = stash.overflowed_loss, None
    if overflowed is not None:  # Otherwise this is part of `run`.
        stash.steps += 1
        if overflowed and hasattr(_amp_state, "stall_watch"):
            _amp_state.stall_watch.check_weights(stash)


def _prepare(stash: Stash, has_closure: bool) -> LossScaler | None:
    """Get the gradients and masters ready. Return the scaler that overflowed, if one did."""
    backward.settle(stash)
    masters = stash.masters
    masters.follow_model()
    masters.drop_cleared_gradients()
    masters.check_gradients()
    overflowed, edited = _read(stash.overflowed_loss, masters.edited())
    if overflowed and has_closure:
        raise RuntimeError(
            "An earlier backward pass overflowed, so this step must be skipped, and a step with a "
            "closure cannot be. Run every backward pass inside the closure, or none."
        )
    masters.take_edits(edited)
    stash.overflowed_loss = None
    return stash.scalers[overflowed - 1] if overflowed else None


def _read(overflowed: Tensor | None, edited: Tensor | None) -> tuple[int, list[int]]:
    """Fetch both in one transfer. This is the one host sync of a training step."""
    if edited is None:
        return 0 if overflowed is None else int(overflowed), []
    if overflowed is None:
        return 0, edited.tolist()
    first, *rest = torch.cat([overflowed.view(1), edited.to(overflowed)]).tolist()
    return first, rest


def _skip(stash: Stash, culprit: LossScaler) -> None:
    _amp_state.say(
        f"Gradient overflow.  Skipping step, loss scaler {culprit.loss_id} "
        f"reducing loss scale to {culprit.loss_scale()}"
    )
    _torch.mark_stepped(stash.optimizer)
    stash.masters.end_step()
    stash.skipped_in_a_row += 1
    if hasattr(_amp_state, "stall_watch"):
        _amp_state.stall_watch.skipped(stash, culprit)


class _Abandoned(Exception):
    """Leaves the optimizer's ``step`` before it can apply a closure's overflowed gradients."""

    def __init__(self, culprit: LossScaler, loss: Any) -> None:
        self.culprit = culprit
        self.loss = loss


class _Closure:
    """Runs a step's closure with the casts back on, and keeps its overflows from the weights."""

    def __init__(self, closure: Callable[..., Any], stash: Stash) -> None:
        self._closure = closure
        self._stash = stash
        self._casts = casts.active()
        self._versions = _torch.versions(stash.params())
        self._calls = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        tried = None
        while True:
            with casts.Only(self._casts):
                loss = self._closure(*args, **kwargs)
            if (culprit := _prepare(self._stash, has_closure=False)) is None:
                return loss
            # Once L-BFGS or SAM has moved the weights, leaving would strand them there. So the
            # closure runs again, for as long as the scale can fall.
            if not self._under_way() or culprit.loss_scale() == tried:
                raise _Abandoned(culprit, loss)
            tried = culprit.loss_scale()
            for param in self._stash.params():
                param.grad = None

    def _under_way(self) -> bool:
        return self._calls > 1 or self._versions != _torch.versions(self._stash.params())
