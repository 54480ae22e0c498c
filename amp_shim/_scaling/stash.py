"""What the shim remembers about one optimizer between a backward pass and its step."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from amp_shim._policy import LOW_PRECISION
from amp_shim._scaling.masters import Masters
from amp_shim._scaling.pairs import Pair
from amp_shim._scaling.scaler import LossScaler


@dataclasses.dataclass
class PendingOverflow:
    """The outcome of backward passes that must not move a scale or skip a step yet.

    Under ``no_sync`` a rank sees its own overflow only, and acting on it would part the ranks.
    After an exception, the script may be about to discard the gradients.
    """

    overflow: Tensor
    scalers: list[LossScaler]


@dataclasses.dataclass
class Unscaled:
    """The gradients have their true values. This is their state outside ``scale_loss``."""

    pending: PendingOverflow | None = None


@dataclasses.dataclass
class Scaled:
    """The gradients carry a loss scale: in a ``scale_loss`` block, or after ``delay_unscale``."""

    scale: Tensor
    scaler: LossScaler
    pending: PendingOverflow | None
    # Parameters and their earlier gradients, kept apart from those of the running pass.
    set_aside: list[tuple[Tensor, Tensor]] = dataclasses.field(default_factory=list)
    # Set if the pass began by zeroing a lost step's gradients: NaN if they were not finite.
    erased: Tensor | None = None


class Stash:
    """``optimizer._amp_stash``. It also answers to the names that scripts read on apex's."""

    def __init__(self, optimizer: Any, master_weights: bool) -> None:
        self.optimizer = optimizer
        self.masters = Masters(optimizer, master_weights)
        self.gradients: Unscaled | Scaled = Unscaled()
        self.open_blocks = 0
        # On the device: 0, or 1 + the loss_id of the first pass that overflowed since the step.
        self.overflowed_loss: Tensor | None = None
        self.scalers: dict[int, LossScaler] = {}  # By loss_id.
        self.steps = self.skipped_in_a_row = 0
        # The BERT resume recipe sets this. Here the masters appear whenever they are needed.
        self.lazy_init_called = True

    def params(self) -> list[Tensor]:
        """What the optimizer updates: masters where there are some, else the model's weights."""
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def weights(self) -> list[Tensor]:
        """The same parameters as the model holds them."""
        params = self.params()
        return list(map(self.masters.weight_of, params)) if self.masters.pairs else params

    def pairs(self, params: list[Tensor]) -> list[Pair]:
        pairs = self.masters.pairs
        return [pairs[id(param)] for param in params if id(param) in pairs] if pairs else []

    def record_overflow(self, scaler: LossScaler, overflow: Tensor) -> None:
        """Skip the next step if ``overflow`` is true. A static scale never skips."""
        if not scaler.dynamic:
            return
        first, latest = self.overflowed_loss, overflow * (scaler.loss_id + 1)
        self.overflowed_loss = (
            latest if first is None else first.where(first.bool(), latest.to(first.device))
        )
        self.scalers[scaler.loss_id] = scaler

    # --- apex's names ---

    @property
    def already_patched(self) -> bool:
        """Whether the next step will be skipped. Reading this syncs with the device."""
        return bool(self.overflowed_loss)

    @property
    def params_have_scaled_gradients(self) -> bool:
        return isinstance(self.gradients, Scaled)

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        return [[pair.weight for pair in group] for group in self._pair_groups()]

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        return [[pair.master for pair in group] for group in self._pair_groups()]

    @property
    def fp32_from_fp32_groups(self) -> list[list[Tensor]]:
        self.masters.follow_model()
        return [
            [p for p in group["params"] if p.requires_grad and id(p) not in self.masters.pairs]
            for group in self.optimizer.param_groups
        ]

    @property
    def all_fp16_params(self) -> list[Tensor]:
        if self.masters.enabled:
            return [weight for group in self.fp16_groups for weight in group]
        return [param for param in self.params() if param.dtype in LOW_PRECISION]

    @property
    def all_fp32_params(self) -> list[Tensor]:
        return [weight for weight in self.weights() if weight.dtype == torch.float32]

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        return [master for group in self.fp32_from_fp16_groups for master in group]

    @property
    def all_fp32_from_fp32_params(self) -> list[Tensor]:
        return [param for group in self.fp32_from_fp32_groups for param in group]

    def _pair_groups(self) -> list[list[Pair]]:
        self.masters.refresh()
        return [self.pairs(group["params"]) for group in self.optimizer.param_groups]
