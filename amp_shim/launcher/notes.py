"""The note after an error that a rule of ``amp-migrate`` knows: the rule, and the command."""

import os

_FIX, _CHECK = "amp-migrate", "amp-migrate check"

#: A pattern for "Type: message", the rules that find the cause, the command, and the cause.
#: The first match counts.
KNOWN_ERRORS = [
    (
        r"RuntimeError: .* is a view and is being modified inplace\. .* returns multiple views",
        "VIEW001",
        _FIX,
        "PyTorch no longer allows in-place writes to the pieces of split, chunk or unbind.",
    ),
    (
        r"RuntimeError: .* another view of its base has been modified inplace\. .* multiple views",
        "VIEW002,VIEW006",
        _FIX,
        "A piece of split, chunk or unbind cannot be used after the whole tensor has changed.",
    ),
    (
        r"RuntimeError: .* This view was created inside a custom Function",
        "VIEW003",
        _FIX,
        "A view that an autograd Function returns cannot be written in place.",
    ),
    (
        r"RuntimeError: A view was created in (no_grad|inference) mode",
        "VIEW004",
        _FIX,
        "A view that was taken with gradients off cannot be written with them on.",
    ),
    (
        r"RuntimeError: a view of a leaf Variable that requires grad is being used in an in-place",
        "VIEW005",
        _FIX,
        "PyTorch no longer allows a write to a view of a parameter with gradients on.",
    ),
    (
        r"AttributeError: module 'torch(\.cuda|\.cpu)?\.amp' has no attribute"
        r" '(initialize|init|scale_loss|master_params|disable_casts|\w*state_dict|\w+_function)'",
        "TORCH005",
        _CHECK,
        "This is a function of apex's amp. PyTorch's amp has a different API.",
    ),
    (
        r"ModuleNotFoundError: No module named 'torch\."
        r"|ImportError: cannot import name '\w+' from 'torch['.]"
        r"|AttributeError: module 'torch(\.[\w.]+)?' has no attribute"
        r"|RuntimeError: This function was deprecated since version [\d.]+ and is now removed",
        "TORCH001",
        _FIX,
        "This PyTorch has no such name. It may be one that an older release had.",
    ),
    (
        r"SyntaxError: .*[(,\n]\s*async\s*=",
        "TORCH003",
        _FIX,
        "`async` is now a keyword of Python, and PyTorch calls the argument `non_blocking`.",
    ),
    (
        r"UnpicklingError: Weights only load failed",
        "TORCH004",
        _CHECK,
        "Since PyTorch 2.6, torch.load reads only tensors and plain data by default.",
    ),
    (
        r"TypeError: \w*(LR|Scheduler|Plateau|Restarts)\.__init__\(\) got an unexpected keyword"
        r" argument 'verbose'|RuntimeError: stft requires the return_complex parameter",
        "TORCH006",
        _FIX,
        "The arguments of this function have changed in PyTorch.",
    ),
    (
        r"ModuleNotFoundError: No module named '(apex\.|(amp_C|apex_C|syncbn|fused_adam_cuda"
        r"|fused_layer_norm_cuda)')",
        "APEX005",
        _CHECK,
        "This part of apex needs a replacement, or a build of NVIDIA's apex.",
    ),
    (
        r"RuntimeError: step\(\) has already been called since the last update\(\)",
        "AMP004",
        _FIX,
        "Every scaler.step needs a scaler.update() after it.",
    ),
    (
        r"RuntimeError: .*binary_cross_entropy and torch\.nn\.BCELoss are unsafe to autocast",
        "AMP007",
        _CHECK,
        "Autocast on a GPU refuses this loss.",
    ),
    (
        r"RuntimeError: value cannot be converted to type (at::|c10::)?Half without overflow",
        "AMP008",
        _CHECK,
        "The range of float16 ends at 65504.",
    ),
    (
        r"RuntimeError: unscale_\(\) (has already been called|is being called after step)",
        "AMP004,AMP010",
        _CHECK,
        "An optimizer can be unscaled only once between two calls of scaler.update().",
    ),
    (
        r"ValueError: Attempting to unscale FP16 gradients",
        "AMP011",
        _CHECK,
        "A GradScaler needs float32 weights.",
    ),
    (
        r"RuntimeError: Index put requires the source and destination dtypes match.*Half",
        "AMP012",
        _CHECK,
        "An assignment through a mask or an index does not convert to or from float16.",
    ),
]


def explain(error: BaseException) -> str | None:
    import re  # Too slow for the start of every interpreter, as is shlex.
    import shlex

    if not isinstance(error, Exception):
        return None
    detail = f"\n{error.text}" if isinstance(error, SyntaxError) else error
    for pattern, rules, command, cause in KNOWN_ERRORS:
        if re.match(pattern, f"{type(error).__name__}: {detail}", re.DOTALL):
            does = "fixes what it can (add --diff to look first)"
            return (
                f"amp_shim: {cause}\n"
                f"See {' and '.join(rules.split(','))}. This command "
                f"{does if command == _FIX else 'lists the places, with what to do'}:\n"
                f"    {command} --select {rules} {shlex.quote(_path_to_check(error))}"
            )
    return None


def _path_to_check(error: Exception) -> str:
    """The innermost file of the program's own. A notebook's cells have none, so it is a folder."""
    files = []
    entry = error.__traceback__
    while entry is not None:
        frame, entry = entry.tb_frame, entry.tb_next
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "amp_shim"):
            files.append(frame.f_code.co_filename)
    if isinstance(error, SyntaxError) and error.filename:
        files.append(error.filename)
    files = [file for file in files if not file.startswith("<frozen ")]
    return os.path.abspath(files[-1]) if files and os.path.isfile(files[-1]) else "."
