"""``amp.scale_loss``."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from amp_shim._autocast import casts
from amp_shim._scaling import backward, pairs
from amp_shim._scaling.optimizer import attach, find_stash, is_optimizer
from amp_shim._scaling.scaler import LossScaler
from amp_shim._scaling.stash import Stash
from amp_shim._state import _amp_state


@contextlib.contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: object = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yield ``loss.float()`` times the loss scale, and unscale the gradients afterwards::

        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()

    After the block, the gradients of ``amp.master_params(optimizer)`` can be clipped, read or
    added to. If they overflowed, the scale halves and each listed optimizer skips its next step.

    Args:
        loss: The loss, which need not be a scalar.
        optimizers: The optimizer, or all of them, whose parameters get gradients from this loss.
        loss_id: Which of the ``num_losses`` scalers to use.
        model: Unused, as in apex.
        delay_unscale: Leave the gradients scaled until a later block ends. This saves some work
            when accumulating.
        delay_overflow_check: Unscale, but neither change the scale nor skip the step.
    """
    if not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError(
            "amp.scale_loss was called before amp.initialize. Add "
            "`model, optimizer = amp.initialize(model, optimizer, opt_level=...)` before it."
        )
    policy = _amp_state.opt_properties
    if not policy.enabled:
        yield loss
        return
    _check_device(loss)
    scaler = _scaler(loss_id)
    if not (scaler.dynamic or policy.master_weights) and scaler.loss_scale() == 1:
        yield loss.float()
        return

    stashes = _stashes(optimizers)
    loss = loss.float()
    if not stashes:  # Adversarial attacks pass `[]`: they want only the input's gradient.
        yield loss * scaler.scale().to(loss.device)
        if not (delay_unscale or delay_overflow_check):
            scaler.unscale([], update=True)
        return
    scale = backward.begin(stashes, scaler)
    try:
        with _open_block(stashes, loss):
            yield loss * scale.to(loss.device)
    except BaseException:
        backward.finish(_outermost(stashes), scaler, aborted=True)
        raise
    if delay_unscale:
        backward.delay(_outermost(stashes))
    else:
        backward.finish(_outermost(stashes), scaler, check=not delay_overflow_check)


@contextlib.contextmanager
def _open_block(stashes: list[Stash], loss: Tensor) -> Iterator[None]:
    watch = _amp_state.stall_watch
    for stash in stashes:
        stash.open_blocks += 1
    try:
        with watch.examine(loss, stashes) if watch.is_due(stashes) else contextlib.nullcontext():
            yield
    finally:
        for stash in stashes:
            stash.open_blocks -= 1
        pairs.note_other_gradients(loss, (p for s in stashes for p in s.masters.pairs.values()))


def _outermost(stashes: list[Stash]) -> list[Stash]:
    """An enclosing block for the same optimizer still needs its gradients scaled."""
    return [stash for stash in stashes if not stash.open_blocks]


def _check_device(loss: Tensor) -> None:
    """apex refused a model on the CPU. Accepting one must not hide that it was moved too late."""
    if list(casts.device_types()) == ["cpu"] and not loss.is_cpu:
        warnings.warn(
            f"The loss is on {loss.device}, where nothing is cast, because the model was on the "
            "CPU at amp.initialize. Move the model before that call.",
            stacklevel=4,
        )


def _scaler(loss_id: int) -> LossScaler:
    scalers: list[LossScaler] = _amp_state.loss_scalers
    try:
        return scalers[loss_id]
    except IndexError:
        raise IndexError(
            f"loss_id={loss_id} is out of range for num_losses={len(scalers)}. "
            "Pass a larger num_losses to amp.initialize."
        ) from None


def _stashes(optimizers: Any) -> list[Stash]:
    several = isinstance(optimizers, Iterable) and not is_optimizer(optimizers)
    return list(dict.fromkeys(map(_stash, optimizers if several else [optimizers])))


def _stash(optimizer: object) -> Stash:
    if (stash := find_stash(optimizer)) is not None:
        return stash
    if not is_optimizer(optimizer):
        raise TypeError(
            "amp.scale_loss takes an optimizer or a list of optimizers, "
            f"not {type(optimizer).__name__}."
        )
    if _amp_state.opt_properties.master_weights:
        raise RuntimeError(
            f"This {type(optimizer).__name__} has no master weights, because it did not go "
            "through amp.initialize. Pass it there together with its model."
        )
    return attach(optimizer, master_weights=False)
