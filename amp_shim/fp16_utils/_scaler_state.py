"""The ``loss_scaler`` entry of an FP16_Optimizer's checkpoint.

We write plain numbers. apex pickled the scaler itself, of one of three classes over the years.
"""

from typing import Any

import torch

from amp_shim._scaling.scaler import GROWTH_INTERVAL, LossScaler
from amp_shim.fp16_utils import loss_scaler

CEILING = 2.0**24


class PickledScaler:
    """Receives the attributes of a pickled ``apex.amp.scaler.LossScaler``."""


def save(scaler: LossScaler) -> dict[str, Any]:
    return {
        "loss_scale": scaler.loss_scale(),
        "unskipped": scaler._unskipped,
        "scale_window": scaler._scale_seq_len,
        "min_loss_scale": scaler._min_loss_scale,
        "max_loss_scale": scaler._max_loss_scale,
    }


def load(saved: object, dynamic: bool) -> LossScaler:
    state = saved if isinstance(saved, dict) else _from_apex(vars(saved))
    scale = state["loss_scale"]
    scaler = LossScaler(
        0, "dynamic" if dynamic else scale, state["min_loss_scale"], state["max_loss_scale"]
    )
    scaler._scale_seq_len = state["scale_window"]
    scaler._loss_scale, scaler._unskipped = scale, state["unskipped"]
    return scaler


def _from_apex(fields: dict[str, Any]) -> dict[str, Any]:
    if "cur_scale" in fields:  # One of the two classes in fp16_utils.loss_scaler.
        window = fields.get("scale_window", GROWTH_INTERVAL)
        clean_passes = fields.get("cur_iter", 0) - fields.get("last_overflow_iter", -1) - 1
        return {
            "loss_scale": fields["cur_scale"],
            "unskipped": clean_passes % window,
            "scale_window": window,
            "min_loss_scale": 1.0,
            "max_loss_scale": torch.finfo(torch.float32).max,
        }
    return {
        "loss_scale": fields["_loss_scale"],
        "unskipped": fields["_unskipped"],
        "scale_window": fields["_scale_seq_len"],
        "min_loss_scale": fields.get("_min_loss_scale"),
        "max_loss_scale": fields.get("_max_loss_scale", CEILING),
    }


# From 2.6 on, torch.load refuses classes that it does not know. These three only hold data.
if torch.__version__ >= "2.6":
    torch.serialization.add_safe_globals(
        [
            (PickledScaler, "apex.amp.scaler.LossScaler"),
            (loss_scaler.LossScaler, "apex.fp16_utils.loss_scaler.LossScaler"),
            (loss_scaler.DynamicLossScaler, "apex.fp16_utils.loss_scaler.DynamicLossScaler"),
        ]
    )
