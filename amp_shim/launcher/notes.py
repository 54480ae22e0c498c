"""The note after a known error: its cause, its line, and a command that leads on.

It also serves a program that died before it imported torch, so it needs only the standard library.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import traceback
from types import FrameType

#: A pattern for "Type: message", the rules that find the cause, and the cause.
#: The first match counts.
KNOWN_ERRORS = [
    (
        r"RuntimeError: .* is a view and is being modified inplace\. .* returns multiple views",
        "VIEW001",
        "PyTorch no longer allows in-place writes to the pieces of split, chunk or unbind.",
    ),
    (
        r"RuntimeError: .* another view of its base has been modified inplace\. .* multiple views",
        "VIEW002,VIEW006",
        "A piece of split, chunk or unbind cannot be used after the whole tensor has changed.",
    ),
    (
        r"RuntimeError: .* This view was created inside a custom Function",
        "VIEW003",
        "A view that an autograd Function returns cannot be written in place.",
    ),
    (
        r"RuntimeError: A view was created in (no_grad|inference) mode",
        "VIEW004",
        "A view that was taken with gradients off cannot be written with them on.",
    ),
    (
        r"RuntimeError: a view of a leaf Variable that requires grad is being used in an in-place",
        "VIEW005",
        "PyTorch no longer allows a write to a view of a parameter with gradients on.",
    ),
    (
        r"AttributeError: module 'torch(\.cuda|\.cpu)?\.amp' has no attribute"
        r" '(initialize|init|scale_loss|master_params|disable_casts|\w*state_dict|\w+_function)'",
        "TORCH005",
        "This is a function of apex's amp. PyTorch's amp has a different API.",
    ),
    (
        r"ModuleNotFoundError: No module named 'torch\."
        r"|ImportError: cannot import name '\w+' from 'torch['.]"
        r"|AttributeError: module 'torch(\.[\w.]+)?' has no attribute"
        r"|RuntimeError: This function was deprecated since version [\d.]+ and is now removed",
        "TORCH001",
        "PyTorch has removed this name.",
    ),
    (
        r"SyntaxError: .*[(,\n]\s*async\s*=",
        "TORCH003",
        "`async` is now a keyword of Python, and PyTorch calls the argument `non_blocking`.",
    ),
    (
        r"TypeError: \w*(LR|Scheduler|Plateau|Restarts)\.__init__\(\) got an unexpected keyword"
        r" argument 'verbose'|RuntimeError: stft requires the return_complex parameter",
        "TORCH006",
        "The arguments of this function have changed in PyTorch.",
    ),
    (
        r"ModuleNotFoundError: No module named '(apex\.|(amp_C|apex_C|syncbn|fused_adam_cuda"
        r"|fused_layer_norm_cuda)')",
        "APEX005",
        "This part of apex needs a replacement, or a build of NVIDIA's apex.",
    ),
    (
        r"RuntimeError: step\(\) has already been called since the last update\(\)",
        "AMP004",
        "Every scaler.step needs a scaler.update() after it.",
    ),
    (
        r"RuntimeError: .*binary_cross_entropy and torch\.nn\.BCELoss are unsafe to autocast",
        "AMP007",
        "Autocast refuses this loss. Give it float32 arguments, in a block with autocast off.",
    ),
    (
        r"RuntimeError: value cannot be converted to type (at::|c10::)?Half without overflow",
        "AMP008",
        "The range of float16 ends at 65504. For a mask, fill with torch.finfo(tensor.dtype).min.",
    ),
    (
        r"RuntimeError: unscale_\(\) (has already been called|is being called after step)",
        "AMP004,AMP010",
        "An optimizer can be unscaled only once between two calls of scaler.update().",
    ),
    (
        r"ValueError: Attempting to unscale FP16 gradients",
        "AMP011",
        "A GradScaler needs float32 weights. Leave the model in float32, and let autocast cast.",
    ),
    (
        r"RuntimeError: Index put requires the source and destination dtypes match.*Half",
        "AMP012",
        "An assignment through a mask or an index does not cast. Cast the value with .to().",
    ),
]

# What a call of CUDA raises without a GPU, on a CPU build of torch or on a CUDA build.
_NO_GPU = (
    r"Torch not compiled with CUDA|Found no NVIDIA driver|No CUDA GPUs are available"
    r"|'torch\._C' has no attribute '_cuda_|dummy base class|without ATen_cuda"
    r"|type torch\.cuda\.\w+ not available|doesn't have NCCL built in|NCCL is only supported with"
    r"|deserialize object on a CUDA device|Cannot access accelerator device|requires CUDA"
    r"|not linked with support for cuda|from the 'CUDA' backend"
)
# And what code that was compiled for a GPU raises on the CPU.
_NO_KERNEL = (
    r"must be a CUDA tensor|[Nn]ot (compiled with|implemented on the) (GPU|CUDA|CPU)|CUDA_HOME"
    r"|from the 'CPU' backend|active drivers|libcud\w+\.so|not implemented for '(Half|BFloat16)'"
    r"|No module named '(\S*cuda\S*|\S+\._(C|ext))'"
)
_CHECK_SECONDS = 20


def explain(error: BaseException) -> str | None:
    if not isinstance(error, Exception):
        return None
    detail = f"\n{error.text}" if isinstance(error, SyntaxError) else error
    text = f"{type(error).__name__}: {detail}"
    note = _refused_file(error, text) or _missing_gpu(text) or _known_to_a_rule(error, text)
    return note and f"amp_shim: {note}"


def _refused_file(error: Exception, text: str) -> str | None:
    if not text.startswith("UnpicklingError: Weights only load failed"):
        return None
    load = next(
        (f.f_locals for f, _ in _frames(error) if f.f_code.co_name == "load" and _is_torchs(f)), {}
    )
    file = getattr(load.get("f"), "name", load.get("f"))
    found = re.search(r"GLOBAL (\S+)", text)
    note = (
        f"torch.load{_at(error)} refused {found[1] if found else 'what it found'} in "
        f"{os.fspath(file) if isinstance(file, (str, os.PathLike)) else 'the file'}.\n"
        "Since PyTorch 2.6 it reads only tensors and plain data, because a pickle can run any "
        "code.\nIf you trust the file, pass weights_only=False there. "
    )
    if not load.get("weights_only_not_set"):  # The variable does not overrule the call.
        return note.rstrip()
    variable = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
    command = _command()
    again = f"{variable}=1 {command}" if command else f'os.environ["{variable}"] = "1"'
    return f"{note}Or, if you trust every file that the program loads:\n    {again}"


def _missing_gpu(text: str) -> str | None:
    if os.environ.get("AMP_SHIM_CPU"):
        if re.search(f"{_NO_GPU}|{_NO_KERNEL}", text):
            return "This needs a real GPU, or code that was compiled for one. --cpu cannot run it."
    elif re.search(_NO_GPU, text):
        again = _command("--cpu") or "amp_shim.install(cpu=True)"
        return f"This code needs CUDA, and PyTorch has none here. For a short check:\n    {again}"
    return None


def _known_to_a_rule(error: Exception, text: str) -> str | None:
    for pattern, rules, cause in KNOWN_ERRORS:
        if not re.match(pattern, text, re.DOTALL):
            continue
        select = ["--select", rules, _place(error)[0]]
        if _amp_migrate("--diff", *select).startswith("--- "):
            does, arguments = "fixes what it can (add --diff to look first)", select
        elif any(rule in _amp_migrate("check", *select) for rule in rules.split(",")):
            does, arguments = "lists the places, with what to do", ["check", *select]
        elif rules == "TORCH001":
            return None  # More likely a slip than a name that torch once had.
        else:
            does, arguments = "says what to do", ["explain", rules.split(",")[-1]]
        return (
            f"{cause}\nSee {' and '.join(rules.split(','))}{_at(error)}. This command {does}:\n"
            f"    {shlex.join(['amp-migrate', *arguments])}"
        )
    return None


def _amp_migrate(*arguments: str) -> str:
    """What a command prints. It is offered only if it has something to say."""
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    command = [shutil.which("amp-migrate", path=path) or "amp-migrate", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_CHECK_SECONDS, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(done.stdout)


def _command(*options: str) -> str | None:
    from amp_shim import _command  # Only after an error of torch's, which the package needs.

    return _command.under_launcher(*options)


def _frames(error: Exception) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_tb(error.__traceback__))


def _is_torchs(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "amp_shim")


def _place(error: Exception) -> tuple[str, int | None]:
    """The innermost line of the program's own. A notebook's cells have none, so it is a folder."""
    places: list[tuple[str, int | None]]
    places = [(f.f_code.co_filename, line) for f, line in _frames(error) if not _is_torchs(f)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    file, line = next((p for p in reversed(places) if not p[0].startswith("<frozen ")), ("", None))
    return (os.path.abspath(file), line) if os.path.isfile(file) else (".", None)


def _at(error: Exception) -> str:
    file, line = _place(error)
    return f" at {file}:{line}" if line else ""
