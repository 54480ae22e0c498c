"""In which precision each operation runs under autocast, and ran under apex at O1.

A name stands for the function in ``torch`` or ``torch.nn.functional``, and for the tensor method.
"""

from __future__ import annotations

HALF_TINY, HALF_MAX = 6.1e-5, 65504.0
HALF_DTYPES = frozenset({"torch.float16", "torch.half", "numpy.float16", "numpy.half"})

#: Both run these in float16. Outside autocast they refuse a mix of float16 and float32.
LOWERED = frozenset(
    """addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d conv_transpose3d linear matmul mm multi_head_attention_forward mv
    prelu""".split()
)
#: Autocast runs these, or a product inside them, in float16. apex left them as they were.
LOWERED_BY_AUTOCAST = frozenset(
    """affine_grid chain_matmul convolution corrcoef cov einsum inner matrix_exp matrix_power
    multi_dot scaled_dot_product_attention vecdot""".split()
)
#: apex promoted their operands, and so does autocast. Outside it they refuse mixed types.
PROMOTED = frozenset("bilinear cross dot grid_sample tensordot".split())
#: apex cast their last two operands to the type of the first. Autocast leaves in-place ops alone.
PRODUCTS_IN_PLACE = frozenset("addbmm_ addmm_ addmv_ addr_ baddbmm_".split())
#: For each operation that writes in place, how many of its last operands need the target's dtype.
WRITES = dict.fromkeys(sorted(PRODUCTS_IN_PLACE), 2) | dict.fromkeys(
    "index_add_ index_copy_ masked_scatter_ scatter_ scatter_add_".split(), 1
)
#: These run a module that they are given.
MODULE_RUNNERS = frozenset("checkpoint checkpoint_sequential data_parallel functional_call".split())
#: CUDA autocast refuses these. apex allowed them in float32.
REFUSED = frozenset({"torch.nn.BCELoss", "torch.nn.functional.binary_cross_entropy"})

#: apex and autocast run these in float32, on the CPU too.
LOSSES = frozenset(
    """binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy ctc_loss
    hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss multilabel_soft_margin_loss nll_loss poisson_nll_loss smooth_l1_loss
    soft_margin_loss triplet_margin_loss""".split()
)
#: apex ran these in float32, and so does CUDA autocast.
FLOAT_ON_CUDA = frozenset(
    """acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1 group_norm interpolate
    layer_norm log log10 log2 log_softmax norm normalize pow prod reciprocal renorm rsqrt sinh
    softmax softmin softplus sum tan""".split()
)
#: Outside autocast these fail, or lose range, on a float16 operand.
CAST_BY_AUTOCAST = LOWERED | PROMOTED | LOSSES | FLOAT_ON_CUDA
#: apex ran these in float32, and no autocast does.
FLOAT_UNDER_APEX = frozenset({"std", "var"})
#: Their operands must be floating-point tensors.
NEED_FLOATS = LOSSES | {"log_softmax", "normalize", "sigmoid", "softmax"}

#: Tensor methods that return the same numbers in the same dtype.
RESHAPES = frozenset(
    """T chunk clone contiguous cuda data detach expand expand_as flatten flip gather index_select
    mT masked_select narrow permute pin_memory repeat reshape split squeeze t to transpose unbind
    unsqueeze view view_as""".split()
)
#: Only tensors have these methods, and each gives one tensor.
GIVE_ONE_TENSOR = frozenset(
    """contiguous detach expand_as index_select masked_select narrow permute tril triu unsqueeze
    view view_as""".split()
)
#: These give values and their indices.
WITH_INDICES = frozenset("kthvalue max median min sort topk".split())
#: What these give is no float16 tensor, whatever they are given.
NEVER_HALF = frozenset(
    """all any argmax argmin argsort bool byte device dim double dtype eq float ge grad gt int
    is_cuda isfinite isinf isnan item keys le long lt multinomial ndim ne nonzero numel numpy
    requires_grad shape size tolist""".split()
)
#: Modules of ``torch.nn`` with no weights, besides the losses.
WEIGHTLESS_MODULES = frozenset(
    """CosineSimilarity Dropout ELU Flatten GELU Identity LeakyReLU LogSoftmax PairwiseDistance
    ReLU Sigmoid Softmax Softplus Tanh Upsample""".split()
)
#: For each operation that fills a tensor, the position of the value in the form that is a method.
FILLS = {
    "fill_": 0,
    "full_like": 0,
    "index_fill": 2,
    "index_fill_": 2,
    "masked_fill": 1,
    "masked_fill_": 1,
    "new_full": 1,
}
