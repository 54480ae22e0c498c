"""Scaling gradients into and out of a backward pass.

Gradients are unscaled after every pass, as in apex. Earlier ones are scaled up again, in place,
before the next pass adds to them. apex put them aside instead, which takes memory for a second set
and keeps them out of DDP's all-reduce.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from amp_shim import _distributed, _gradients, _masters
from amp_shim._policy import LOW_PRECISION
from amp_shim._scaler import LossScaler
from amp_shim._stash import Stash, Unjudged


def begin(stashes: list[Stash], scaler: LossScaler) -> Tensor:
    """Bring the existing gradients to the current scale, and return that scale."""
    for stash in stashes:
        if stash.master_weights and not stash.open_blocks:
            stash.masters.swap_in()  # For weights that have been unfrozen since the last pass.
            stash.masters.begin_use()
            stash.masters.drop_cleared_gradients()
    scale = scaler.scale(_device_of(stashes))
    for stash, params in _each_param_once(stashes):
        if stash.scaled_by is None:
            _scale_up(stash, params, scale)
        else:
            _rescale(stash, params, scale)
    for stash in stashes:
        stash.scaled_by = scale, scaler
    return scale


def delay(stashes: list[Stash]) -> None:
    """End a pass and leave its gradients scaled."""
    for stash in stashes:
        if stash.scaled_by is not None:
            _gradients.multiply([grad for _, grad in stash.set_aside], stash.scaled_by[0])
            _take_back(stash)
            stash.masters.await_gradients()


def finish(
    stashes: list[Stash], scaler: LossScaler, *, check: bool = True, aborted: bool = False
) -> None:
    """End a pass: unscale, and if ``check``, update the scale and decide on the next step."""
    stashes = [stash for stash in stashes if stash.scaled_by is not None]
    if not stashes:
        return
    weights = (weight for stash in stashes for weight in stash.weights())
    too_early = aborted or _distributed.left_unreduced(weights)
    overflow = _unscale(stashes, scaler, update=check and not too_early)
    earlier = [s for stash in stashes if stash.unjudged for s in stash.unjudged.scalers]
    involved = list(dict.fromkeys([scaler, *earlier]))
    for stash in stashes:
        stash.unjudged = Unjudged(overflow, involved) if too_early else None
    if check and not too_early:
        # The sum does not tell which loss overflowed, so every scale that is in it comes down.
        for other in involved[1:]:
            other.update(overflow)
        for stash in stashes:
            stash.judge(scaler, overflow)


def settle(stash: Stash) -> None:
    """Before a step, finish whatever ``scale_loss`` had to leave open."""
    if stash.scaled_by is not None:
        if not stash.open_blocks:
            stash.masters.drop_cleared_gradients()
        finish([stash], stash.scaled_by[1])
    if (unjudged := stash.unjudged) is not None:
        stash.unjudged = None
        for scaler in unjudged.scalers:
            scaler.update(unjudged.overflow)
            stash.judge(scaler, unjudged.overflow)


def _device_of(stashes: list[Stash]) -> torch.device:
    """Where to keep the scale: with the parameters, and on an accelerator if any of them is."""
    params = (param for stash in stashes for param in stash.params())
    return next((param.device for param in params if not param.is_cpu), torch.device("cpu"))


def _each_param_once(stashes: list[Stash]) -> Iterator[tuple[Stash, list[Tensor]]]:
    """Share out the parameters. One that is already scaled goes to the stash that knows it."""
    seen: set[int] = set()
    for stash in sorted(stashes, key=lambda stash: stash.scaled_by is None):
        params = {id(param): param for param in stash.params() if id(param) not in seen}
        seen.update(params)
        yield stash, list(params.values())


def _scale_up(stash: Stash, params: list[Tensor], scale: Tensor) -> None:
    pairs = stash.pairs(params)
    for pair in pairs:
        pair.weight.grad = None
    if not (grads := _gradients.of(params)):
        return
    if stash.verdict is not None:
        # If the step is lost already, its leftovers must not count against this pass too.
        stash.erased = _gradients.largest(grads, scale.device) * 0
        _gradients.zero_if(grads, stash.verdict)
    if stash.unjudged is None:
        _set_aside_half_gradients(stash, params)
        _gradients.multiply(_gradients.of(params) if stash.set_aside else grads, scale)
        return
    if any(scaler.dynamic for scaler in stash.unjudged.scalers):
        # An overflow reaches the other ranks through the gradients, and clip_grad_value_ may
        # have erased it from them.
        scale = scale.masked_fill(stash.unjudged.overflow.to(scale.device), math.nan)
    _gradients.multiply(grads, scale)
    _masters.move_to_weights(pairs)


def _set_aside_half_gradients(stash: Stash, params: list[Tensor]) -> None:
    """Scaled up in place, a sum of half-precision gradients could overflow where no term does."""
    for param in params:
        if param.dtype in LOW_PRECISION and param.grad is not None:
            # A copy, because the original can be a view of a DDP bucket that this pass reuses.
            stash.set_aside.append((param, param.grad.detach().clone()))
            param.grad = None


def _take_back(stash: Stash) -> None:
    for param, earlier in stash.set_aside:
        param.grad = earlier if param.grad is None else param.grad.detach().add_(earlier)
    stash.set_aside.clear()


def _rescale(stash: Stash, params: list[Tensor], scale: Tensor) -> None:
    """Convert scaled gradients, in case another loss or another optimizer changed the scale."""
    if stash.scaled_by is not None and (carried := stash.scaled_by[0]) is not scale:
        weights = [pair.weight for pair in stash.pairs(params)]
        _gradients.multiply(_gradients.of(params + weights), scale / carried.to(scale.device))


def _unscale(stashes: list[Stash], scaler: LossScaler, update: bool) -> Tensor:
    scale = scaler.scale()
    everything = []
    for stash, params in _each_param_once(stashes):
        _rescale(stash, params, scale)
        if pairs := stash.pairs(params):
            _masters.add_to_masters(pairs)
        everything += params
    overflow = scaler.unscale(everything, update=update)
    for stash in stashes:
        stash.scaled_by = None
        _take_back(stash)
        _show_erased_overflow(stash)
        stash.masters.await_gradients()
    return overflow


def _show_erased_overflow(stash: Stash) -> None:
    """Scripts test the gradients' norm to learn that a step is lost, so it must stay NaN."""
    erased, stash.erased = stash.erased, None
    if erased is not None:
        grads = (grad for param in stash.params() if (grad := param.grad) is not None)
        if (first := next((grad for grad in grads if not grad.is_sparse), None)) is not None:
            first.detach().add_(erased.to(first.device))
