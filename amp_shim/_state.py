"""What the latest ``initialize`` set up, under the names that scripts know from apex."""

from typing import Any

from amp_shim._policy import Policy


class AmpState:
    verbosity = 1
    allow_incoming_model_not_fp32 = False

    # Absent until set, because scripts use hasattr to ask whether amp is in use. The last three
    # have the types of the parts that fill them, which this module must not import.
    opt_properties: Policy
    loss_scalers: list[Any]
    handle: Any
    stall_watch: Any

    def say(self, message: str) -> None:
        if self.verbosity > 0:
            print(message)

    def clear(self) -> None:
        vars(self).clear()


_amp_state = AmpState()
