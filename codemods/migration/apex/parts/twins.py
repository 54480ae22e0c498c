"""Calls of apex's classes that one of torch's makes with the same meaning."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from typing import NamedTuple

from codemods.findings import Options
from codemods.migration.apex.parts.uses import Use, apex_imports
from codemods.program.module import Module


class Twin(NamedTuple):
    """torch's class, under ``torch``, and how the call's arguments change."""

    name: str
    dropped: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    #: A difference that the code cannot rule out.
    caveat: str = ""


class _Class(NamedTuple):
    #: How many positional arguments, and which keywords, mean the same in torch.
    positional: int
    keywords: tuple[str, ...]
    #: Options of apex alone, with the literal values that the twin covers.
    switches: Mapping[str, tuple[bool, ...]]
    #: Text, anywhere in the project, of code that could tell the two classes apart.
    tells: tuple[str, ...]
    twin: Callable[[Mapping[str, ast.expr]], Twin | None]


def _adam(options: Mapping[str, ast.expr]) -> Twin | None:
    if "betas" in options:  # torch refuses `(0, 0.9)`, for its int.
        betas = getattr(options["betas"], "elts", [None])
        if not all(isinstance(getattr(beta, "value", None), float) for beta in betas):
            return None
    caveat = (
        "torch counts steps for each parameter, apex for each group; the bias correction differs "
        "for a parameter that goes without a gradient in some steps"
    )
    if getattr(options.get("adam_w_mode"), "value", True) is False:
        return Twin("optim.Adam", caveat=caveat)
    added = () if "weight_decay" in options else ("weight_decay=0.0",)
    return Twin("optim.AdamW", added=added, caveat=caveat)


def _sgd(options: Mapping[str, ast.expr]) -> Twin | None:
    # By default apex zeroes gradients, so momentum and decay go on for a parameter that is unused.
    return Twin("optim.SGD") if "set_grad_none" in options else None


def _ddp(options: Mapping[str, ast.expr]) -> Twin:
    added = ("broadcast_buffers=False", "find_unused_parameters=True")
    return Twin("nn.parallel.DistributedDataParallel", added=added)


# Half parameters get float32 state in apex and half state in torch. amp_shim's O2 and O3 make them.
_HALF = (
    r"\.half\(",
    r"\.bfloat16\(",
    r"\.(?:to|type)\([^()]*(?:float16|half|dtype)",
    "torch_dtype",
    "set_default_",
    "deepspeed",
    "FP16_?Opt",
    r"initialize\(",
)
_CLASSES = {
    "FusedAdam": _Class(
        positional=2,
        keywords=("params", "lr", "betas", "eps", "weight_decay"),
        switches={
            "adam_w_mode": (True, False),
            "bias_correction": (True,),
            "amsgrad": (False,),
            "set_grad_none": (True,),
        },
        # apex keeps `step` in the groups, so its checkpoints do not load into torch's class.
        tells=(
            *_HALF,
            r"""bias_correction["']|step["']\]""",
            "load_state_dict|resume|ckpt_path",
        ),
        twin=_adam,
    ),
    "FusedSGD": _Class(
        positional=6,
        keywords=("params", "lr", "momentum", "dampening", "weight_decay", "nesterov"),
        switches={"set_grad_none": (True,), "wd_after_momentum": (False,)},
        tells=_HALF,
        twin=_sgd,
    ),
    "FusedLayerNorm": _Class(
        positional=3,
        keywords=("normalized_shape", "eps", "elementwise_affine"),
        switches={"memory_efficient": (True, False)},
        # Initialisation and weight decay often go by a test for torch's class, also in libraries.
        tells=(
            r"nn\.(?:\w+\.)*LayerNorm\b(?!\()",
            r"torch\.nn[\w.]* import[^.]{0,200}?\bLayerNorm",
            r"""LayerNorm\w*["']""",
            r"transformers|timm|fairseq|mmcv|mmengine",
        ),
        twin=lambda options: Twin("nn.LayerNorm"),
    ),
    "DistributedDataParallel": _Class(
        positional=1,
        keywords=("module",),
        # With delay, apex also reduces after a forward pass that bypasses the wrapper.
        switches={"delay_allreduce": (False,), "gradient_average": (True,)},
        tells=(r"able_allreduce", r"allreduce_params", r"needs_refresh", r"utils\.checkpoint"),
        twin=_ddp,
    ),
}


def twin_of(module: Module, use: Use, options: Options) -> Twin | None:
    known, call = _CLASSES.get(use.name), use.call
    # Before 2.0, torch's `zero_grad` left zeros where FusedAdam's left None.
    if not (known and call and use.dotted.endswith(use.name) and options.supports(2, 0)):
        return None
    if len(call.args) > known.positional or any(isinstance(a, ast.Starred) for a in call.args):
        return None
    given = {item.arg or "**": item.value for item in call.keywords}
    dropped = tuple(name for name in given if name not in known.keywords)
    for name in dropped:
        value = given[name]
        if not (isinstance(value, ast.Constant) and value.value in known.switches.get(name, ())):
            return None
    twin = known.twin(given)
    if twin is None or _is_told_apart(module, use.name, known):
        return None
    return Twin(twin.name, dropped, twin.added, twin.caveat)


def _is_told_apart(module: Module, name: str, known: _Class) -> bool:
    project = module.project
    if any(any(project.search(pattern)) for pattern in known.tells):
        return True
    for path in project.search(name):
        text = project.source(path).text
        packages = [package for package in ("apex", "amp_shim") if package in text]
        other = project.try_module(path) if packages else None
        imports = [item for p in packages if other for item in apex_imports(other, p)]
        if any(use.name == name and not use.call for item in imports for use in item.uses):
            return True  # Such as `isinstance`, which torch's class would not pass.
    return False
