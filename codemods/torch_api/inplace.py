"""The in-place operations, and how each differs from its out-of-place form."""

import ast

from codemods.torch_api import aliasing, names, saved

OPERATORS: dict[type[ast.operator], tuple[str, str]] = {
    ast.Add: ("add", "+"),
    ast.Sub: ("sub", "-"),
    ast.Mult: ("mul", "*"),
    ast.Div: ("div", "/"),
    ast.FloorDiv: ("floor_divide", "//"),
    ast.Mod: ("remainder", "%"),
    ast.Pow: ("pow", "**"),
    ast.MatMult: ("matmul", "@"),
    ast.BitAnd: ("bitwise_and", "&"),
    ast.BitOr: ("bitwise_or", "|"),
    ast.BitXor: ("bitwise_xor", "^"),
    ast.LShift: ("bitwise_left_shift", "<<"),
    ast.RShift: ("bitwise_right_shift", ">>"),
}
#: These change a tensor's shape and leave its memory alone.
SHAPE_WRITES = names("squeeze unsqueeze transpose t swapaxes swapdims")
#: Out of place, these give the first operand's dtype whatever the others are.
KEEPS_DTYPE = SHAPE_WRITES | names("masked_fill index_fill tril triu")
#: Out of place, these give the dtype that all operands promote to.
PROMOTES_DTYPE = names("""
    add sub subtract mul multiply div divide true_divide floor_divide remainder fmod neg negative
    abs absolute clamp clip clamp_min clamp_max floor ceil round trunc frac sign relu sigmoid tanh
    sin cos atan erf erfc sqrt nan_to_num lerp addcmul addcdiv
""")
#: Out of place, autocast runs these in float32, or they have a result type of their own.
OWN_DTYPE = names("""
    pow square exp expm1 log log2 log10 log1p reciprocal rsqrt tan asin acos sinh cosh erfinv
""")
OUT_OF_PLACE = KEEPS_DTYPE | PROMOTES_DTYPE | OWN_DTYPE
#: The operations that have an in-place form, named with a final underscore.
WRITES = (
    OUT_OF_PLACE
    | saved.ACTIVATIONS
    | names("""
        addbmm addmm addmv addr baddbmm acosh asinh atanh atan2 arccos arcsin arctan arctan2
        as_strided bernoulli bitwise_and bitwise_or bitwise_xor bitwise_not cauchy copy copysign
        cumprod cumsum deg2rad rad2deg digamma lgamma dropout eq ne lt le gt ge exp2 exponential
        fill fill_diagonal fix float_power geometric hardtanh heaviside hypot index_add index_copy
        index_put index_reduce ldexp log_normal logical_and logical_or logical_not logical_xor logit
        masked_scatter normal put random renorm scatter scatter_add scatter_reduce sgn sinc uniform
        xlogy zero
    """)
)
#: Where ``inplace`` stands among a function's arguments. A layer takes it one place earlier.
INPLACE_POSITION = {
    **dict.fromkeys(["relu", "relu6", "selu", "silu", "mish", "hardswish", "hardsigmoid"], 1),
    **dict.fromkeys(["elu", "celu", "leaky_relu"], 2),
    **dict.fromkeys([*aliasing.DROPOUTS, "threshold", "hardtanh"], 3),
    "rrelu": 4,
}
#: The same functions, by the name of their layer in lower case.
LAYER_FUNCTIONS = {name.replace("_", ""): name for name in INPLACE_POSITION}


def written_by(name: str) -> str | None:
    """``mul`` for ``mul_``, and None for a name that is not that of a write."""
    return name[:-1] if name.endswith("_") and name[:-1] in WRITES else None
