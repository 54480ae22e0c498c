"""Which operations give a view of their input, by the name of the method or function."""

from codemods.torch_api import names

SPLITS = names("split split_with_sizes chunk unbind")
WRITABLE_SPLITS = names(
    "tensor_split hsplit vsplit dsplit unsafe_split unsafe_chunk unsafe_split_with_sizes"
)
VIEWS = names("""
    view view_as unflatten squeeze unsqueeze permute transpose t swapaxes swapdims movedim moveaxis
    expand expand_as broadcast_to narrow select diagonal unfold as_strided adjoint view_as_real
    view_as_complex atleast_1d atleast_2d atleast_3d
""")
#: These may show one element in several places.
REPEATING_VIEWS = names("expand expand_as broadcast_to unfold as_strided")
VIEW_ATTRIBUTES = names("T mT H mH real imag")
#: A view or a copy, depending on strides.
RESHAPES = names("reshape reshape_as flatten ravel rearrange")
DROPOUTS = names("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
#: The tensor itself, where there is nothing to do.
PASSES = DROPOUTS | names("contiguous cpu cuda positive conj as_tensor asarray requires_grad_")
CASTS = names("to type type_as float half bfloat16 double long int short byte char bool")
#: A view that we cannot count on.
RARELY_VIEWS = names("""
    real imag resolve_conj resolve_neg pin_memory as_subclass rename refine_names align_to align_as
    to_dense coalesce sum_to_size detach_
""")
BROADCASTS = names("meshgrid broadcast_tensors")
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
INTEGER_DTYPES = names("long int short byte char bool")
