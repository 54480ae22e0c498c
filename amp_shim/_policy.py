"""An opt level and its overrides, checked once and frozen."""

import dataclasses
import math
from typing import Any, Literal

import torch

LOW_PRECISION = (torch.float16, torch.bfloat16)

LossScale = float | Literal["dynamic"]

# apex's banners, to the letter, because people search their logs for them.
_BANNERS = {
    "O0": "Pure FP32 training.\n",
    "O1": "Insert automatic casts around Pytorch functions and Tensor methods.\n",
    "O2": "FP16 training with FP32 batchnorm and FP32 master weights.\n",
    "O3": "Pure FP16 training.",
}


@dataclasses.dataclass(frozen=True)
class Policy:
    """What scripts know as ``_amp_state.opt_properties``. The defaults mean "disabled"."""

    enabled: bool = False
    opt_level: str | None = None
    cast_model_type: torch.dtype | None = None
    patch_torch_functions: bool = False
    keep_batchnorm_fp32: bool | None = None
    master_weights: bool | None = None
    loss_scale: LossScale = 1.0

    @property
    def options(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def defaults(opt_level: str, dtype: torch.dtype) -> Policy:
    if opt_level not in _BANNERS:
        raise RuntimeError(
            f"Unexpected optimization level {opt_level}. Use 'O0', 'O1', 'O2' or 'O3'; "
            "each starts with the letter O, not a zero."
        )
    if dtype not in LOW_PRECISION:
        raise ValueError(
            f"dtype must be torch.float16 or torch.bfloat16, not {dtype!r}. "
            "To train in float32, use opt_level='O0'."
        )
    # bfloat16 has the range of float32, so its gradients need no scaling.
    scale: LossScale = "dynamic" if dtype == torch.float16 else 1.0
    return {
        "O0": Policy(True, "O0", torch.float32, False, None, False, 1.0),
        "O1": Policy(True, "O1", None, True, None, None, scale),
        "O2": Policy(True, "O2", dtype, False, True, True, scale),
        "O3": Policy(True, "O3", dtype, False, False, False, 1.0),
    }[opt_level]


def override(policy: Policy, **overrides: Any) -> Policy:
    """Apply the overrides that are not None, and refuse those that contradict the level."""
    given = {name: value for name, value in overrides.items() if value is not None}
    if policy.opt_level == "O1":
        _check_o1(given)
    elif given.get("patch_torch_functions"):
        raise RuntimeError(
            f"patch_torch_functions=True does not go with opt_level='{policy.opt_level}'. "
            "Drop it, or use opt_level='O1'."
        )
    if "keep_batchnorm_fp32" in given:
        given["keep_batchnorm_fp32"] = _parse_keep_batchnorm(given["keep_batchnorm_fp32"])
    if "loss_scale" in given:
        given["loss_scale"] = _parse_loss_scale(given["loss_scale"])
    return dataclasses.replace(policy, **given)


def describe(before: Policy, after: Policy) -> str:
    """The report that ``initialize`` prints."""

    def table(policy: Policy) -> list[str]:
        return [f"{name:22} : {value}" for name, value in policy.options.items()]

    level = str(after.opt_level)
    return "\n".join(
        [
            f"Selected optimization level {level}:  {_BANNERS[level]}",
            "Defaults for this optimization level are:",
            *table(before),
            "Processing user overrides (additional kwargs that are not None)...",
            "After processing overrides, optimization options are:",
            *table(after),
        ]
    )


def _check_o1(given: dict[str, Any]) -> None:
    refused: list[str] = [
        name for name in ("master_weights", "keep_batchnorm_fp32") if name in given
    ]
    if given.get("cast_model_type") not in (None, False, torch.float32):
        refused.append("cast_model_type")
    if refused:
        raise RuntimeError(
            f"{refused[0]}={given[refused[0]]!r} does not go with opt_level='O1', which keeps "
            "every weight in float32. Leave it as None, or use opt_level='O2'."
        )


def _parse_keep_batchnorm(value: object) -> bool:
    if isinstance(value, bool) or value in ("True", "False"):
        return str(value) == "True"
    # apex used an assert statement here, and the shim keeps its exception types.
    raise AssertionError(
        f"keep_batchnorm_fp32 must be True, False, 'True', 'False' or None, not {value!r}."
    )


def _parse_loss_scale(value: Any) -> LossScale:
    if value == "dynamic":
        return "dynamic"
    try:
        scale = float(value)
    except ValueError:
        scale = math.nan
    if not 0 < scale < math.inf:
        raise ValueError(f"loss_scale must be 'dynamic' or a positive number, not {value!r}.")
    return scale
