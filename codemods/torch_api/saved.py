"""What `backward` needs of each operation. One that is in no set here may save its inputs."""

from codemods.torch_api import names

SAVES_NOTHING = names("""
    add sub subtract rsub neg negative clone sum mean cumsum cat concat concatenate stack hstack
    vstack repeat tile repeat_interleave flip roll pad tril triu masked_fill index_select where
    floor ceil round trunc sign copy fill zero index_put index_fill setitem getitem diag
    split_copy unbind_copy sort topk
""")
SAVES_RESULT = names("""
    sigmoid tanh exp exp2 expm1 sqrt rsqrt reciprocal tan relu softmax log_softmax softmin
""")
#: In place, these save their result as well.
ACTIVATIONS = names("leaky_relu elu selu celu rrelu threshold")
#: Each operand is saved for the gradient of the other.
PRODUCTS = names("mul multiply matmul mm bmm mv dot outer")
QUOTIENTS = names("div divide true_divide")
SAVES_INPUT = names("""
    sin cos asin acos atan atan2 sinh cosh erf log log2 log10 log1p abs square pow clamp clip
    clamp_min clamp_max norm std var prod cumprod logsumexp gelu silu mish softplus leaky_relu elu
    selu celu relu6 hardtanh hardswish hardsigmoid layer_norm batch_norm group_norm normalize
    linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d mse_loss l1_loss maximum minimum
""")
