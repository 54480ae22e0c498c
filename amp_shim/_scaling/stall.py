"""One warning, with the cause, when training has stopped because steps go on overflowing."""

import contextlib
import functools
import math
import warnings
import weakref
from collections.abc import Iterator

from torch import Tensor, nn

from amp_shim._scaling import gradients
from amp_shim._scaling.scaler import LossScaler
from amp_shim._scaling.stash import Stash

# A healthy run can skip about twenty steps while the scale comes down from its start.
PATIENCE = 25


class StallWatch:
    """Examines the backward passes of one step only, so that a healthy run pays nothing."""

    def __init__(self, models: list[nn.Module]) -> None:
        self._models = [weakref.ref(model) for model in models]
        self._cause: str | None = None
        self._warned = False

    def is_due(self, stashes: list[Stash]) -> bool:
        return not self._warned and any(s.skipped_in_a_row == PATIENCE - 1 for s in stashes)

    @contextlib.contextmanager
    def examine(self, loss: Tensor, stashes: list[Stash]) -> Iterator[None]:
        """Find out where the backward pass in the block first goes wrong."""
        if not loss.isfinite().all():
            self._cause = (
                "The loss itself is not finite, which no loss scale can cure. Look for bad input, "
                "a learning rate that is too high, or an activation beyond float16's 65504."
            )
        with contextlib.ExitStack() as hooks:
            for weight in (w for stash in stashes for w in stash.weights() if w.requires_grad):
                hook = weight.register_hook(functools.partial(self._check_gradient, weight))
                hooks.callback(hook.remove)
            yield

    def stepped(self, stash: Stash) -> None:
        if stash.skipped_in_a_row == PATIENCE - 1:
            self._cause = None

    def skipped(self, stash: Stash, scaler: LossScaler) -> None:
        self.check_weights(stash)
        if self._warned or stash.skipped_in_a_row < PATIENCE:
            return
        self._warned = True
        cause = self._cause or (
            "The loss and this process's new gradients are finite, so the overflow comes from "
            "another rank, or from old gradients that zero_grad() has not cleared."
        )
        warnings.warn(
            f"amp has skipped {PATIENCE} steps in a row, and loss scaler {scaler.loss_id} is down "
            f"to {scaler.loss_scale():g}. {cause}",
            RuntimeWarning,
            stacklevel=6,
        )

    def check_weights(self, stash: Stash) -> None:
        """After an overflow, see whether it has reached the weights, which no skip can mend."""
        params = [p for p in (*stash.params(), *stash.weights()) if p.is_floating_point()]
        if self._warned or not params or gradients.largest(params, params[0].device).isfinite():
            return
        # Not -inf, with which some models rule a choice out.
        ruined = (p for p in params if not p.is_sparse and not p.lt(math.inf).all())
        if (param := next(ruined, None)) is None:
            return
        self._warned = True
        warnings.warn(
            f"amp: the weights are not finite since step {stash.steps}, first "
            f"{self._name(stash.masters.weight_of(param))}, so training cannot recover. A step "
            "that overflows is skipped, but code that adds its gradient to the weights, as "
            "sharpness-aware and adversarial training do, runs all the same. Guard that code "
            "with `if torch.isfinite(gradient_norm):`. If there is none, the last update or a "
            "load put them there.",
            RuntimeWarning,
            stacklevel=7,
        )

    def _check_gradient(self, weight: Tensor, grad: Tensor | None) -> None:
        if self._cause or grad is None or gradients.largest([grad], grad.device).isfinite():
            return
        self._cause = (
            f"The loss is finite, and the first gradient to overflow is that of "
            f"{self._name(weight)}. Look between it and the loss for an op such as sqrt, log or a "
            "division at zero, or run that part in float32."
        )

    def _name(self, weight: Tensor) -> str:
        for model in (ref() for ref in self._models):
            for name, param in () if model is None else model.named_parameters():
                if param is weight:
                    return f"'{name}'"
        return f"a parameter of shape {tuple(weight.shape)}"
