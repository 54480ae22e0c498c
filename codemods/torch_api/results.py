"""What kind of value each operation gives, and which names only a tensor has."""

from codemods.torch_api import aliasing, names, saved

SIZES = names("size stride shape")
METADATA = names("""
    dim ndimension ndim numel nelement element_size storage_offset data_ptr get_device dtype device
    layout requires_grad is_cuda is_leaf grad_fn is_contiguous is_floating_point is_tensor
    retain_grad register_hook share_memory_
""")
TO_PYTHON = names("item tolist equal allclose")
FACTORIES = names("""
    zeros ones empty full eye arange linspace logspace rand randn randint randperm tensor
    zeros_like ones_like empty_like full_like rand_like randn_like randint_like new new_zeros
    new_ones new_empty new_full new_tensor tril_indices triu_indices
""")
COMPARISONS = names("""
    eq ne lt le gt ge isnan isinf isfinite isclose isin logical_and logical_or logical_not
    logical_xor
""")
UNDIFFERENTIABLE = COMPARISONS | names("""
    argmax argmin argsort argwhere nonzero count_nonzero bincount bucketize searchsorted histc
    multinomial bernoulli one_hot any all bitwise_and bitwise_or bitwise_not bitwise_xor
""")
#: With a dimension, these give (values, indices).
WITH_INDICES = names("max min median mode sort topk kthvalue cummax cummin")

#: Known to give one new tensor, so that unpacking the result iterates over a tensor.
NEW_TENSOR = (
    saved.SAVES_NOTHING
    | saved.SAVES_RESULT
    | saved.SAVES_INPUT
    | saved.PRODUCTS
    | saved.QUOTIENTS
    | names("""
        gather scatter scatter_add masked_select interpolate grid_sample embedding addmm baddbmm
        addcmul addcdiv lerp cross_entropy nll_loss avg_pool2d adaptive_avg_pool2d cdist inverse
        remainder fmod floor_divide nan_to_num amax amin pixel_shuffle cosine_similarity
    """)
) - names("copy fill zero setitem getitem where split_copy unbind_copy sort topk")
#: Methods that numpy's arrays have too.
ARRAY_METHODS = names("""
    reshape flatten ravel squeeze transpose swapaxes diagonal sum mean std var prod cumsum cumprod
    clip round repeat dot max min argmax argmin argsort nonzero any all shape ndim dtype T
""")
#: Methods and attributes that only a tensor is likely to have.
TENSOR_METHODS = (
    aliasing.VIEWS
    | saved.SAVES_RESULT
    | names("""
        size dim numel contiguous clone detach cpu cuda float half double long type_as
        clamp abs pow square sin cos log norm masked_fill gather matmul mul flip device
        requires_grad new new_zeros new_ones
    """)
) - ARRAY_METHODS.union(["select", "expand", "t"])
#: Functions whose first argument is not a tensor.
TAKES_SEQUENCE = FACTORIES | names("cat concat concatenate stack hstack vstack as_tensor asarray")

#: The attributes in which the layers of `torch.nn` hold their parameters.
PARAMETERS = ("weight", "bias")
