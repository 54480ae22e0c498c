"""What torch's operations do to memory and to autograd, by the name of the method or function."""

from __future__ import annotations

import ast


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Which memory the result lies in.

SPLITS = _names("split split_with_sizes chunk unbind")
WRITABLE_SPLITS = _names(
    "tensor_split hsplit vsplit dsplit unsafe_split unsafe_chunk unsafe_split_with_sizes"
)
VIEWS = _names("""
    view view_as unflatten squeeze unsqueeze permute transpose t swapaxes swapdims movedim moveaxis
    expand expand_as broadcast_to narrow select diagonal unfold as_strided adjoint view_as_real
    view_as_complex atleast_1d atleast_2d atleast_3d
""")
#: These may show one element in several places.
REPEATING_VIEWS = _names("expand expand_as broadcast_to unfold as_strided")
VIEW_ATTRIBUTES = _names("T mT H mH real imag")
#: A view or a copy, depending on strides.
RESHAPES = _names("reshape reshape_as flatten ravel rearrange")
DROPOUTS = _names("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
#: The tensor itself, where there is nothing to do.
PASSES = DROPOUTS | _names("contiguous cpu cuda positive conj as_tensor asarray requires_grad_")
CASTS = _names("to type type_as float half bfloat16 double long int short byte char bool")
#: A view that we cannot count on.
RARELY_VIEWS = _names("""
    real imag resolve_conj resolve_neg pin_memory as_subclass rename refine_names align_to align_as
    to_dense coalesce sum_to_size detach_
""")
BROADCASTS = _names("meshgrid broadcast_tensors")
DTYPES = {
    "float32": "float",
    "float16": "half",
    "float64": "double",
    "int64": "long",
    "int32": "int",
    "int16": "short",
    "int8": "char",
    "uint8": "byte",
}
INTEGER_DTYPES = _names("long int short byte char bool")

# Results that are not tensors, or have no gradient.

SIZES = _names("size stride shape")
METADATA = _names("""
    dim ndimension ndim numel nelement element_size storage_offset data_ptr get_device dtype device
    layout requires_grad is_cuda is_leaf grad_fn is_contiguous is_floating_point is_tensor
    retain_grad register_hook share_memory_
""")
TO_PYTHON = _names("item tolist equal allclose")
FACTORIES = _names("""
    zeros ones empty full eye arange linspace logspace rand randn randint randperm tensor
    zeros_like ones_like empty_like full_like rand_like randn_like randint_like new new_zeros
    new_ones new_empty new_full new_tensor tril_indices triu_indices
""")
COMPARISONS = _names("""
    eq ne lt le gt ge isnan isinf isfinite isclose isin logical_and logical_or logical_not
    logical_xor
""")
UNDIFFERENTIABLE = COMPARISONS | _names("""
    argmax argmin argsort argwhere nonzero count_nonzero bincount bucketize searchsorted histc
    multinomial bernoulli one_hot any all bitwise_and bitwise_or bitwise_not bitwise_xor
""")
#: With a dimension, these give (values, indices).
WITH_INDICES = _names("max min median mode sort topk kthvalue cummax cummin")

# What `backward` needs. An operation in none of these sets may save its inputs.

SAVES_NOTHING = _names("""
    add sub subtract rsub neg negative clone sum mean cumsum cat concat concatenate stack hstack
    vstack repeat tile repeat_interleave flip roll pad tril triu masked_fill index_select where
    floor ceil round trunc sign copy fill zero index_put index_fill setitem getitem diag
    split_copy unbind_copy sort topk
""")
SAVES_RESULT = _names("""
    sigmoid tanh exp exp2 expm1 sqrt rsqrt reciprocal tan relu softmax log_softmax softmin
""")
#: In place, these save their result as well.
ACTIVATIONS = _names("leaky_relu elu selu celu rrelu threshold")
#: Each operand is saved for the gradient of the other.
PRODUCTS = _names("mul multiply matmul mm bmm mv dot outer")
QUOTIENTS = _names("div divide true_divide")
SAVES_INPUT = _names("""
    sin cos asin acos atan atan2 sinh cosh erf log log2 log10 log1p abs square pow clamp clip
    clamp_min clamp_max norm std var prod cumprod logsumexp gelu silu mish softplus leaky_relu elu
    selu celu relu6 hardtanh hardswish hardsigmoid layer_norm batch_norm group_norm normalize
    linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d mse_loss l1_loss maximum minimum
""")

#: Known to give one new tensor, so that unpacking the result iterates over a tensor.
NEW_TENSOR = (
    SAVES_NOTHING
    | SAVES_RESULT
    | SAVES_INPUT
    | PRODUCTS
    | QUOTIENTS
    | _names("""
        gather scatter scatter_add masked_select interpolate grid_sample embedding addmm baddbmm
        addcmul addcdiv lerp cross_entropy nll_loss avg_pool2d adaptive_avg_pool2d cdist inverse
        remainder fmod floor_divide nan_to_num amax amin pixel_shuffle cosine_similarity
    """)
) - _names("copy fill zero setitem getitem where split_copy unbind_copy sort topk")
#: Methods that numpy's arrays have too.
ARRAY_METHODS = _names("""
    reshape flatten ravel squeeze transpose swapaxes diagonal sum mean std var prod cumsum cumprod
    clip round repeat dot max min argmax argmin argsort nonzero any all shape ndim dtype T
""")
#: Methods and attributes that only a tensor is likely to have.
TENSOR_METHODS = (
    VIEWS
    | SAVES_RESULT
    | _names("""
        size dim numel contiguous clone detach cpu cuda float half double long type_as
        clamp abs pow square sin cos log norm masked_fill gather matmul mul flip device
        requires_grad new new_zeros new_ones
    """)
) - ARRAY_METHODS.union(["select", "expand", "t"])
#: Functions whose first argument is not a tensor.
TAKES_SEQUENCE = FACTORIES | _names("cat concat concatenate stack hstack vstack as_tensor asarray")

# Writes.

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
SHAPE_WRITES = _names("squeeze unsqueeze transpose t swapaxes swapdims")
#: Out of place, these give the first operand's dtype whatever the others are.
TWINS_OF_FIRST = SHAPE_WRITES | _names("masked_fill index_fill tril triu")
#: Out of place, these give the dtype that all operands promote to.
TWINS_PROMOTING = _names("""
    add sub subtract mul multiply div divide true_divide floor_divide remainder fmod neg negative
    abs absolute clamp clip clamp_min clamp_max floor ceil round trunc frac sign relu sigmoid tanh
    sin cos atan erf erfc sqrt nan_to_num lerp addcmul addcdiv
""")
#: Out of place, autocast runs these in float32, or they have a result type of their own.
TWINS_RETYPING = _names("""
    pow square exp expm1 log log2 log10 log1p reciprocal rsqrt tan asin acos sinh cosh erfinv
""")
TWINS = TWINS_OF_FIRST | TWINS_PROMOTING | TWINS_RETYPING
#: The operations that have an in-place form, named with a final underscore.
WRITES = (
    TWINS
    | ACTIVATIONS
    | _names("""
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
    **dict.fromkeys([*DROPOUTS, "threshold", "hardtanh"], 3),
    "rrelu": 4,
}


def written_by(name: str) -> str | None:
    """``mul`` for ``mul_``, and None for a name that is not that of a write."""
    return name[:-1] if name.endswith("_") and name[:-1] in WRITES else None
