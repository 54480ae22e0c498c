"""What amp_shim provides of apex, and what people use in place of the rest.

The names are spelled out because this package never imports amp_shim. A test compares the two.
"""

from __future__ import annotations

import ast

from codemods.program.module import Module
from codemods.program.names import import_path, within
from codemods.program.syntax import argument, is_constant

AMP = "apex.amp"
#: The names of amp that amp_shim has, and that a star import gives.
AMP_NAMES = frozenset(
    """_amp_state amp disable_casts float_function half_function init initialize load_state_dict
    master_params promote_function register_float_function register_half_function
    register_promote_function scale_loss state_dict""".split()
)
#: What apex holds beside amp.
OTHER_PARTS = frozenset(
    """RNN contrib fp16_utils fused_dense install mlp multi_tensor_apply normalization optimizers
    parallel pyprof reparameterization transformer""".split()
)

_FP16_HELPERS = (
    "BN_convert_float FP16Model clip_grad_norm convert_module convert_network "
    "master_params_to_model_params model_grads_to_master_grads network_to_half prep_param_lists "
    "to_python_float tofp16"
)
_SYNC_BN = "SyncBatchNorm convert_syncbn_model create_syncbn_process_group"
_NAMES = {
    "contrib.optimizers": "FP16_Optimizer FusedAdam",
    "contrib.optimizers.fp16_optimizer": "FP16_Optimizer",
    "contrib.optimizers.fused_adam": "FusedAdam",
    "fp16_utils": f"DynamicLossScaler FP16_Optimizer LossScaler {_FP16_HELPERS}",
    "fp16_utils.fp16_optimizer": "FP16_Optimizer",
    "fp16_utils.fp16util": _FP16_HELPERS,
    "fp16_utils.loss_scaler": "DynamicLossScaler LossScaler to_python_float",
    "multi_tensor_apply": "MultiTensorApply multi_tensor_applier",
    "normalization": "FusedLayerNorm FusedRMSNorm",
    "normalization.fused_layer_norm": "FusedLayerNorm FusedRMSNorm",
    "optimizers": "FP16_Optimizer FusedAdagrad FusedAdam FusedLAMB FusedNovoGrad FusedSGD",
    "optimizers.fp16_optimizer": "FP16_Optimizer",
    "optimizers.fused_adagrad": "FusedAdagrad",
    "optimizers.fused_adam": "FusedAdam",
    "optimizers.fused_lamb": "FusedLAMB",
    "optimizers.fused_novograd": "FusedNovoGrad",
    "optimizers.fused_sgd": "FusedSGD",
    "parallel": f"DistributedDataParallel {_SYNC_BN}",
    "parallel.LARC": "LARC",
    "parallel.distributed": "DistributedDataParallel",
    "parallel.optimized_sync_batchnorm": "SyncBatchNorm",
    "parallel.sync_batchnorm": _SYNC_BN,
}
#: For each module of apex that amp_shim has too, its names.
PROVIDED = {f"apex.{module}": frozenset(names.split()) for module, names in _NAMES.items()}
#: Names that a star import of a provided module got from apex and does not get from amp_shim.
STAR_GAPS = frozenset(
    {"MixedFusedLayerNorm", "MixedFusedRMSNorm", "FusedMixedPrecisionLamb", "ReduceOp", "Reducer"}
)
#: Options that amp_shim's class refuses unless they are off.
REFUSED_OPTIONS = {
    "DistributedDataParallel": ("allreduce_communicators", "retain_allreduce_buffers"),
    "FusedAdam": ("capturable", "master_weights"),
}
#: The compiled extensions that scripts import, which are top-level modules.
EXTENSIONS = tuple(
    """amp_C apex_C fast_layer_norm fast_multihead_attn fmhalib fused_adam_cuda fused_dense_cuda
    fused_lamb_cuda fused_layer_norm_cuda fused_weight_gradient_mlp_cuda mlp_cuda
    scaled_masked_softmax_cuda scaled_softmax_cuda scaled_upper_triang_masked_softmax_cuda syncbn
    xentropy_cuda""".split()
)
_KERNELS = ("_dummy_overflow_buf", "multi_tensor_adam", "multi_tensor_lamb", "multi_tensor_sgd")

_REMOVED = (
    "apex.parallel",
    "apex.fp16_utils",
    "apex.RNN",
    "apex.pyprof",
    "apex.reparameterization",
)
_ADVICE = {
    "amp_C": "torch's _foreach operations",
    "apex_C": "torch._utils._flatten_dense_tensors",
    "fused_adam_cuda": "torch.optim.AdamW with fused=True",
    "fused_layer_norm_cuda": "torch.nn.functional.layer_norm",
    "apex.multi_tensor_apply": "torch's _foreach operations",
    "apex.contrib.clip_grad": "torch.nn.utils.clip_grad_norm_",
    "apex.contrib.fmha": "torch.nn.functional.scaled_dot_product_attention",
    "apex.contrib.layer_norm": "torch.nn.LayerNorm",
    "apex.contrib.multihead_attn": "torch.nn.MultiheadAttention",
    "apex.contrib.sparsity": "torch.sparse or torchao",
    "apex.contrib.xentropy": "torch.nn.functional.cross_entropy with label_smoothing",
    "apex.fused_dense": "torch.nn.Linear",
    "apex.mlp": "torch.nn.Sequential",
    "apex.normalization": "torch.nn.LayerNorm or torch.nn.RMSNorm",
    "apex.parallel.Reducer": "torch.distributed.all_reduce",
    "apex.pyprof": "torch.profiler",
    "apex.reparameterization": "torch.nn.utils.parametrizations.weight_norm",
    "apex.RNN": "torch.nn.LSTM or torch.nn.GRU",
    "apex.transformer": "Megatron Core",
}


def is_apex(dotted: str) -> bool:
    return dotted.partition(".")[0] in ("apex", *EXTENSIONS)


def is_amp(dotted: str) -> bool:
    return within(dotted, AMP)


def split(dotted: str) -> tuple[str, str]:
    """The longest provided module in a dotted name (or its first name), and what follows."""
    parts = dotted.split(".")
    ends = (n for n in range(len(parts), 1, -1) if ".".join(parts[:n]) in PROVIDED)
    end = next(ends, 1)
    return ".".join(parts[:end]), ".".join(parts[end:])


def is_provided(dotted: str) -> bool:
    module, member = split(dotted)
    return module in PROVIDED and (not member or member.partition(".")[0] in PROVIDED[module])


def is_exported(package: str, name: str) -> bool:
    """Whether a star import of a package gives a name."""
    if package == "apex":
        return name == "amp" or name in OTHER_PARTS
    return package in PROVIDED and (name in STAR_GAPS or name in PROVIDED[package])


def gap(module: Module, node: ast.expr, dotted: str) -> str | None:
    """What amp_shim lacks for one use. The bare package, as in ``if apex:``, lacks nothing."""
    if dotted != "apex" and not is_provided(dotted):
        return dotted
    call = module.call_of(node)
    if within(dotted, "apex.multi_tensor_apply"):  # The shim's only says that it is not available.
        imported = (import_path(module, a).partition(".")[0] for a in module.nodes(ast.alias))
        is_test = dotted.endswith(".available") and set(imported).isdisjoint(EXTENSIONS)
        return None if is_test else dotted
    if "optimizers" in dotted and _works_with_kernels(module):
        return f"{dotted}'s kernel"
    for item in call.keywords if call else ():
        is_refused = item.arg in REFUSED_OPTIONS.get(split(dotted)[1], ())
        if is_refused and not is_constant(item.value, False, None):
            return f"{dotted}({item.arg}=...)"
    return None


def _works_with_kernels(module: Module) -> bool:
    """Subclasses call the kernels, and wrappers of the early FusedAdam pass it gradients."""
    steps = filter(None, map(module.call_of, module.named("step")))
    passes_gradients = any(argument(step, "grads") or argument(step, "scale") for step in steps)
    return passes_gradients or any(map(module.named, _KERNELS))


def is_removed(dotted: str) -> bool:
    """Whether even a current apex lacks it."""
    return any(within(dotted, package) for package in _REMOVED)


def advice(dotted: str) -> str | None:
    return next((text for package, text in _ADVICE.items() if within(dotted, package)), None)
