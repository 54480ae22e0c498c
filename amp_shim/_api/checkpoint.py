"""The loss scalers in apex's checkpoint format."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from amp_shim._state import _amp_state


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return ``{"loss_scaler0": {"loss_scale": 65536.0, "unskipped": 0}, ...}``.

    The entries are added to ``destination`` if one is given. There are none while amp is disabled.
    """
    if destination is None:
        destination = OrderedDict()
    for index, scaler in enumerate(getattr(_amp_state, "loss_scalers", [])):
        destination[f"loss_scaler{index}"] = {
            "loss_scale": scaler.loss_scale(),
            "unskipped": scaler._unskipped,
        }
    return destination


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restore the loss scalers from ``amp.state_dict()``, apex's, or a GradScaler's.

    Entries are assigned by position. A GradScaler's state goes to every scaler, and only its
    scale and its count of clean steps are used.
    """
    if not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError("Call amp.initialize before amp.load_state_dict.")
    if not _amp_state.opt_properties.enabled:
        return
    scalers = _amp_state.loss_scalers
    entries = _entries(state_dict, len(scalers))
    if len(entries) != len(scalers):
        print(
            f"Warning: state_dict contains {len(entries)} entries, "
            f"while {len(scalers)} loss_scalers are used"
        )
    if len(entries) > len(scalers):
        print(f"Skipping loss_scaler[{len(scalers)}], since num_losses was set to {len(scalers)}")
    for scaler, (scale, unskipped) in zip(scalers, entries, strict=False):
        scaler._loss_scale = scale
        scaler._unskipped = unskipped


def _entries(saved: Mapping[str, Any], num_losses: int) -> list[tuple[float, int]]:
    if saved.keys() >= {"scale", "_growth_tracker"}:
        return [(saved["scale"], saved["_growth_tracker"])] * num_losses
    if unexpected := [f'"{key}"' for key in saved if "loss_scaler" not in key]:
        raise RuntimeError(
            f"Error(s) in loading state_dict. Unexpected key(s) in state_dict: "
            f"{', '.join(unexpected)}. Pass what amp.state_dict() or GradScaler.state_dict() "
            "returned, not the whole checkpoint."
        )
    return [(entry["loss_scale"], entry["unskipped"]) for entry in saved.values()]
