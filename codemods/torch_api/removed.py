"""What a current torch no longer has, and what took its place."""

from __future__ import annotations

#: Names with an exact replacement: the dotted name of something to import.
MOVED = {
    "torch._overrides": "torch.overrides",
    "torch._six.FileNotFoundError": "builtins.FileNotFoundError",
    "torch._six.builtins": "builtins",
    "torch._six.container_abcs": "collections.abc",
    "torch._six.imap": "builtins.map",
    "torch._six.inf": "math.inf",
    "torch._six.nan": "math.nan",
    "torch._six.queue": "queue",
    "torch._utils._accumulate": "itertools.accumulate",
    "torch.hub._download_url_to_file": "torch.hub.download_url_to_file",
    "torch.is_deterministic": "torch.are_deterministic_algorithms_enabled",
    "torch.set_deterministic": "torch.use_deterministic_algorithms",
    "torch.tensor.Tensor": "torch.Tensor",
    "torch.utils.model_zoo.HASH_REGEX": "torch.hub.HASH_REGEX",
    "torch.utils.model_zoo._download_url_to_file": "torch.hub.download_url_to_file",
    "torch.utils.model_zoo.urlparse": "urllib.parse.urlparse",
}
#: The release that brought a replacement, where that is later than native amp.
SINCE = {
    "torch._overrides": (1, 7),
    "torch.is_deterministic": (1, 8),
    "torch.set_deterministic": (1, 8),
}
#: Names with an exact replacement: the value that they had under every Python that torch supports.
VALUES = {
    "torch._six.PY2": "False",
    "torch._six.PY3": "True",
    "torch._six.int_classes": "int",
    "torch._six.string_classes": "(str, bytes)",
}
#: Names, and whole packages, whose replacement takes other arguments or gives other results.
ADVICE = {
    "torch._six": "Python's own names",
    "torch._thnn": "torch.nn.functional",
    "torch.autograd.gradcheck.zero_gradients": "`tensor.grad = None`",
    "torch.btrifact": "torch.linalg.lu_factor",
    "torch.btrisolve": "torch.linalg.lu_solve",
    "torch.cholesky": "torch.linalg.cholesky, with `upper` as a keyword",
    "torch.distributed._backend": "torch.distributed.get_backend()",
    "torch.distributed.deprecated": "torch.distributed",
    "torch.distributed.dist_backend": "torch.distributed.Backend",
    "torch.distributed.pipeline": "torch.distributed.pipelining",
    "torch.eig": "torch.linalg.eig, which returns complex tensors",
    "torch.gels": "torch.linalg.lstsq, with the two arguments swapped",
    "torch.gesv": "torch.linalg.solve, with the two arguments swapped",
    "torch.ifft": "torch.fft.ifftn, which takes a complex tensor",
    "torch.irfft": "torch.fft.irfftn, which takes a complex tensor",
    "torch.jit.get_trace_graph": "torch.jit.trace",
    "torch.legacy": "torch.nn and torch.optim",
    "torch.lstsq": "torch.linalg.lstsq, with the two arguments swapped",
    "torch.matrix_rank": "torch.linalg.matrix_rank",
    "torch.nn._functions": "torch.nn.functional",
    "torch.nn.modules.linear._LinearWithBias": "torch.nn.Linear",
    "torch.onnx._export": "torch.onnx.export",
    "torch.onnx.dynamo_export": "torch.onnx.export with dynamo=True",
    "torch.onnx.export_to_pretty_string": "torch.onnx.export, and onnx.printer.to_text",
    "torch.onnx.set_training": "the model's train() and eval()",
    "torch.potrf": "torch.linalg.cholesky with upper=True",
    "torch.potrs": "torch.cholesky_solve with upper=True",
    "torch.qr": 'torch.linalg.qr, with mode="complete" for some=False',
    "torch.rfft": "torch.fft.rfftn, which returns a complex tensor",
    "torch.solve": "torch.linalg.solve, with the two arguments swapped and only one result",
    "torch.symeig": 'torch.linalg.eigh with UPLO="U"',
    "torch.trtrs": "torch.linalg.solve_triangular, with the two arguments swapped",
    "torch.utils.data.dataloader._DataLoaderIter": "iter(loader)",
    "torch.utils.ffi": "torch.utils.cpp_extension",
    "torch.utils.serialization.load_lua": "the torchfile package",
}
NAMES = MOVED.keys() | VALUES.keys() | ADVICE.keys()
#: Those that are still there to be named, and raise when they are called.
STUBS = frozenset(f"torch.{n}" for n in "cholesky eig lstsq matrix_rank qr solve symeig".split())
#: Functions whose name now belongs to a module.
NOT_CALLABLE = {"torch.fft": "torch.fft.fftn, which takes a complex tensor"}

#: Methods of a tensor whose ``async`` argument is now ``non_blocking``.
NON_BLOCKING = frozenset({"copy_", "cuda", "to", "type"})
#: What ``apex.amp`` has, and no amp module of torch.
APEX_AMP = frozenset(
    """disable_casts float_function half_function init initialize load_state_dict master_params
    promote_function register_float_function register_half_function register_promote_function
    scale_loss state_dict""".split()
)
#: Packages whose objects ``torch.load`` refuses by default, and calls that give numpy's.
PICKLED = ("easydict.", "pathlib.", "torch.nn.", "torch.optim.", "types.", "yacs.")
NUMPY_RESULTS = frozenset(
    f"numpy.{name}" for name in "array asarray float32 float64 mean random.get_state zeros".split()
)
