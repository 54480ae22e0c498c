"""Scaling gradients into and out of a backward pass.

Gradients are unscaled after every pass, as in apex. Earlier ones are scaled up again, in place,
before the next pass adds to them. apex put them aside instead, which takes memory for a second set
and keeps them out of DDP's all-reduce.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from amp_shim._autocast import weights
from amp_shim._policy import LOW_PRECISION
from amp_shim._scaling import distributed, gradients, pairs
from amp_shim._scaling.scaler import LossScaler, exclusively
from amp_shim._scaling.stash import PendingOverflow, Scaled, Stash, Unscaled


@exclusively
def begin(stashes: list[Stash], scaler: LossScaler) -> Tensor:
    """Bring the existing gradients to the current scale, and return that scale."""
    for stash in stashes:
        if not stash.open_blocks:
            stash.masters.begin_pass()
    scale = scaler.scale(_device_of(stashes))
    gradients.separate([param for stash in stashes for param in stash.params()])
    for stash, params in _each_param_once(stashes):
        if isinstance(state := stash.gradients, Unscaled):
            stash.gradients = Scaled(scale, scaler, state.pending)
            _scale_up(stash, stash.gradients, params)
        else:
            _rescale(stash, state, params, scale)
            state.scale, state.scaler = scale, scaler
    return scale


@exclusively
def delay(stashes: list[Stash]) -> None:
    """End a pass and leave its gradients scaled."""
    gradients.separate([weight for stash in stashes for weight in stash.weights()])
    for stash, state in _scaled(stashes).items():
        gradients.multiply([grad for _, grad in state.set_aside], state.scale)
        _take_back(state)
        stash.masters.await_gradients()
    _end_pass(stashes)


@exclusively
def finish(
    stashes: list[Stash], scaler: LossScaler, *, check: bool = True, aborted: bool = False
) -> None:
    """End a pass: unscale, and if ``check``, update the scale and decide on the next step."""
    if not (states := _scaled(stashes)):
        return
    too_early = aborted or distributed.leaves_unreduced(w for s in states for w in s.weights())
    overflow = _unscale(states, scaler, update=check and not too_early)
    earlier = [s for state in states.values() if state.pending for s in state.pending.scalers]
    involved = list(dict.fromkeys([scaler, *earlier]))
    for stash in states:
        stash.gradients = Unscaled(PendingOverflow(overflow, involved) if too_early else None)
    if check and not too_early:
        # The sum does not tell which loss overflowed, so every scale that is in it comes down.
        for other in involved[1:]:
            other.update(overflow)
        for stash in states:
            stash.record_overflow(scaler, overflow)
    _end_pass(stashes)


@exclusively
def settle(stash: Stash) -> None:
    """Before a step, finish whatever ``scale_loss`` had to leave open."""
    if isinstance(stash.gradients, Scaled):
        if not stash.open_blocks:
            stash.masters.drop_cleared_gradients()
        finish([stash], stash.gradients.scaler)
    if (pending := stash.gradients.pending) is not None:
        stash.gradients = Unscaled()
        for scaler in pending.scalers:
            scaler.update(pending.overflow)
            stash.record_overflow(scaler, pending.overflow)


def _end_pass(stashes: list[Stash]) -> None:
    for stash in stashes:
        for pair in stash.masters.pairs.values():
            pair.note_gradient()
    weights.forget()


def _scaled(stashes: list[Stash]) -> dict[Stash, Scaled]:
    return {stash: stash.gradients for stash in stashes if isinstance(stash.gradients, Scaled)}


def _device_of(stashes: list[Stash]) -> torch.device:
    """Where to keep the scale: with the parameters, and on an accelerator if any of them is."""
    params = (param for stash in stashes for param in stash.params())
    return next((param.device for param in params if not param.is_cpu), torch.device("cpu"))


def _each_param_once(stashes: list[Stash]) -> Iterator[tuple[Stash, list[Tensor]]]:
    """Share out the parameters. One that is already scaled goes to the stash that knows it."""
    seen: set[int] = set()
    for stash in sorted(stashes, key=lambda stash: isinstance(stash.gradients, Unscaled)):
        params = gradients.distinct(stash.params())
        yield stash, [param for param in params if id(param) not in seen] if seen else params
        seen.update(map(id, params))


def _scale_up(stash: Stash, state: Scaled, params: list[Tensor]) -> None:
    scale, paired = state.scale, stash.pairs(params)
    for pair in paired:
        pair.weight.grad = None
    if not (grads := gradients.of(params)):
        return
    # If the step is lost already, its overflow must not count against this pass too.
    lost = stash.overflowed_loss
    if state.pending is None and not distributed.leaves_unreduced(stash.weights()):
        _set_aside_half_gradients(state, params)
        grads = gradients.of(params) if state.set_aside else grads
        if lost is None:
            gradients.multiply(grads, scale)
            return
        state.erased = gradients.erase_overflow(grads, lost, scale)
        if state.set_aside:
            state.erased += gradients.erase_overflow([grad for _, grad in state.set_aside], lost)
        return
    if lost is not None:
        state.erased = gradients.erase_overflow(grads, lost)
    # An all-reduce is still to come, and it sees only what is on the model's weights.
    if state.pending is not None and any(scaler.dynamic for scaler in state.pending.scalers):
        # An overflow reaches the other ranks through the gradients, and clip_grad_value_ may
        # have erased it from them.
        scale = scale.masked_fill(state.pending.overflow.to(scale.device), math.nan)
    gradients.multiply(grads, scale)
    pairs.move_to_weights(paired)


def _set_aside_half_gradients(state: Scaled, params: list[Tensor]) -> None:
    """Scaled up in place, a sum of half-precision gradients could overflow where no term does."""
    for param in params:
        if param.dtype in LOW_PRECISION and param.grad is not None:
            # A copy, because the original can be a view of a DDP bucket that this pass reuses.
            state.set_aside.append((param, param.grad.detach().clone()))
            param.grad = None


def _take_back(state: Scaled) -> None:
    for param, earlier in state.set_aside:
        param.grad = earlier if param.grad is None else param.grad.detach().add_(earlier)
    state.set_aside.clear()


def _rescale(stash: Stash, state: Scaled, params: list[Tensor], scale: Tensor) -> None:
    """Convert scaled gradients, in case another loss or another optimizer changed the scale."""
    if state.scale is not scale:
        paired = [pair.weight for pair in stash.pairs(params)]
        gradients.multiply(gradients.of(params + paired), scale / state.scale.to(scale.device))


def _unscale(states: dict[Stash, Scaled], scaler: LossScaler, update: bool) -> Tensor:
    scale = scaler.scale()
    gradients.separate([weight for stash in states for weight in stash.weights()])
    everything = []
    for stash, params in _each_param_once(list(states)):
        pairs.add_to_masters(stash.pairs(params))
        if (carried := states[stash].scale) is not scale:  # Another thread has moved the scale.
            gradients.multiply(gradients.of(params), scale / carried.to(scale.device))
        everything += params
    overflow = scaler.unscale(everything, update=update)
    for stash, state in states.items():
        _take_back(state)
        _show_erased_overflow(stash, state)
        stash.masters.await_gradients()
    return overflow


def _show_erased_overflow(stash: Stash, state: Scaled) -> None:
    """Scripts test the gradients' norm to learn that a step is lost, so it must stay NaN."""
    if state.erased is not None:
        grads = (param.grad for param in stash.params())
        dense = (grad for grad in grads if grad is not None and not grad.is_sparse)
        if (first := next(dense, None)) is not None:
            first.detach().add_(state.erased.to(first.device))
