"""How each op is cast at O1, where that is not left to autocast.

The rule behind the table: no op is less precise than under apex, and none raises where apex ran.
apex cast a fixed list of Python functions and nothing inside them. Autocast has other lists, one
for each device type, and also reaches the matrix products inside other ops.

``python -m tests.shim.op_sweep`` finds the ops that are missing here, by running PyTorch's own
samples of every op with and without the casts.
"""

import enum


class Cast(enum.Enum):
    """The dtype in which an op runs. Autocast is off inside it."""

    HALF = enum.auto()
    FLOAT = enum.auto()
    WIDEST = enum.auto()  # That of its widest argument, so float32 arguments stay as they are.
    TARGET = enum.auto()  # That of the tensor that it writes to.
    ATTENTION = enum.auto()  # The widest of query, key and value.
    NONE = enum.auto()  # Its arguments are left alone.


def _each(cast: Cast, names: str) -> dict[str, Cast]:
    return dict.fromkeys(names.split(), cast)


_WRITES = """index_put index_add index_copy index_reduce masked_scatter put
scatter scatter_add scatter_reduce lerp"""

#: Dispatcher ops, on every device type. One entry covers the function, the method and the module.
OPS = {
    # apex's float16 list. Autocast has most of it, but refuses a float64 operand, and cannot
    # share the copy of a weight without letting it go stale.
    **_each(
        Cast.HALF,
        """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc
        linear prelu addmm addmv addr matmul mm mv addbmm baddbmm bmm
        lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell""",
    ),
    # apex's float32 list, and the loss that it allowed in float32 only.
    **_each(
        Cast.FLOAT,
        """acos asin cosh erfinv exp expm1 log log10 log2 reciprocal rsqrt sinh tan pow
        cumprod cumsum dist prod std sum var renorm
        norm frobenius_norm nuclear_norm linalg_vector_norm linalg_matrix_norm linalg_norm
        softplus softmax log_softmax layer_norm group_norm cosine_similarity grid_sampler
        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
        _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa
        binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss
        cross_entropy_loss ctc_loss hinge_embedding_loss kl_div l1_loss margin_ranking_loss
        mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss_nd poisson_nll_loss
        smooth_l1_loss soft_margin_loss triplet_margin_loss""",
    ),
    # apex's list of promotions, where PyTorch does not promote by itself.
    **_each(Cast.WIDEST, "addcdiv addcmul atan2 bilinear cross dot"),
    # Autocast lowers these, and apex did not.
    **_each(
        Cast.WIDEST,
        "einsum chain_matmul linalg_multi_dot linalg_vecdot convolution _convolution",
    ),
    "scaled_dot_product_attention": Cast.ATTENTION,
    # Autocast would lower a matrix product inside these.
    **_each(
        Cast.WIDEST,
        """affine_grid_generator tensordot inner linalg_matmul cov corrcoef
        matrix_power linalg_matrix_power matrix_exp linalg_matrix_exp pinverse linalg_pinv
        _sparse_mm _sparse_addmm""",
    ),
    # apex cast the arguments of an in-place product to the type of its target.
    **_each(Cast.TARGET, "addmm_ addmv_ addr_ addbmm_ baddbmm_"),
    # These refuse mixed types, which they meet where an op has another dtype here than in apex.
    **_each(Cast.WIDEST, f"{_WRITES} isclose vdot heaviside"),
    **{f"{name}_": Cast.TARGET for name in _WRITES.split()},
}

_RECURRENT = "lstm gru rnn_tanh rnn_relu"

#: What one device type needs besides.
DEVICE_OPS = {
    "cpu": {
        # On CUDA, autocast casts these into the flat buffer that cuDNN needs.
        **_each(Cast.HALF, _RECURRENT),
        # Otherwise each tensor of a clip would go through the kernel of the single norm.
        "_foreach_norm": Cast.FLOAT,
        # They promote by themselves. CPU autocast refuses the other half-precision type.
        **_each(Cast.NONE, "cat stack"),
    },
}

#: And in bfloat16. Autocast gives cuDNN float16 all the same, and there is no loss scale then.
BFLOAT16_OPS = {"cuda": _each(Cast.WIDEST, _RECURRENT)}

#: Arithmetic of a half-precision tensor with a float32 one, which apex did in float32. PyTorch
#: does not if the float32 tensor has no dimensions, or if the operator is augmented (``+=``).
#: These run too often for a dispatcher kernel, so their Python names are wrapped.
PROMOTED_FUNCTIONS = "add div mul eq ge gt le lt ne".split()
PROMOTED_OPERATORS = [
    f"__{name}__"
    for name in """add sub mul truediv radd rsub rmul rtruediv iadd isub imul itruediv
    eq ge gt le lt ne""".split()
]

#: On apex's float32 list, but written in Python, with steps that no op above covers.
FLOAT_FUNCTIONALS = ["local_response_norm", "multilabel_soft_margin_loss"]
