"""What the latest ``initialize`` set up, under the names that scripts know from apex."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from amp_shim._handle import Handle
    from amp_shim._policy import Policy
    from amp_shim._scaler import LossScaler
    from amp_shim._stall import StallWatch


class AmpState:
    verbosity = 1
    allow_incoming_model_not_fp32 = False

    # Absent until set, because scripts use hasattr to ask whether amp is in use.
    opt_properties: Policy
    loss_scalers: list[LossScaler]
    handle: Handle
    stall_watch: StallWatch

    def say(self, message: str) -> None:
        if self.verbosity > 0:
            print(message)

    def clear(self) -> None:
        vars(self).clear()


_amp_state = AmpState()
