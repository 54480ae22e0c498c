"""The functions that a rewrite may add to the user's file, as templates. Each is rare.

``$name`` is the function's own name, ``$torch`` and ``$functools`` are the libraries' names in that
file, and ``$to_float32`` is another of these functions.
"""

TEMPLATES = {
    "upcast": """\
def $name(tensor):
    return tensor.float() if tensor.dtype == $torch.$dtype else tensor
""",
    "to_float32": '''\
def $name(value):
    """Widen the $dtype tensors in a value, and leave all else as it is."""
    if $torch.is_tensor(value):
        return value.float() if value.dtype == $torch.$dtype else value
    if isinstance(value, dict):
        value = value.copy()
        for key, item in list(value.items()):
            value[key] = $name(item)
    return type(value)(map($name, value)) if type(value) in (list, tuple) else value
''',
    "without_autocast": '''\
def $name(function):
    """Run a function in the precision of its operands: $dtype only if they all are."""

    def wrapper(*args, **kwargs):
        tensors = [t for arg in args for t in (arg if type(arg) in (list, tuple) else [arg])]
        if any(getattr(t, "dtype", None) == $torch.float32 for t in [*tensors, *kwargs.values()]):
            args, kwargs = $to_float32(args), $to_float32(kwargs)
        with $autocast_off:
            return function(*args, **kwargs)

    return wrapper
''',
    # torch.amp.custom_fwd is no substitute for these two: it turns autocast off for the body.
    "float_function": '''\
def $name(function):
    """Give a function float32 arguments."""

    @$functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*$to_float32(args), **$to_float32(kwargs))

    return wrapper
''',
    "half_function": '''\
def $name(function):
    """Give a function float16 arguments while autocast is on."""

    def cast(value):
        if type(value) in (list, tuple):
            return type(value)(map(cast, value))
        return value.half() if $torch.is_tensor(value) and value.is_floating_point() else value

    @$functools.wraps(function)
    def wrapper(*args, **kwargs):
        if $torch.is_autocast_enabled($other_device):
            args, kwargs = cast(args), {key: cast(value) for key, value in kwargs.items()}
        return function(*args, **kwargs)

    return wrapper
''',
    "to_half": '''\
def $name(model):
    """Keep a model's weights in float16, while its callers go on with float32."""

    def cast(value, dtype):
        if isinstance(value, dict):
            value = value.copy()
            for key, item in list(value.items()):
                value[key] = cast(item, dtype)
        elif type(value) in (list, tuple):
            value = type(value)(cast(item, dtype) for item in value)
        return value.to(dtype) if $torch.is_tensor(value) and value.is_floating_point() else value

    def forward(*args, **kwargs):
        args, kwargs = cast((args, kwargs), $torch.float16)
        return cast(inner(*args, **kwargs), $torch.float32)

    inner, model.forward = model.half().forward, forward
    return model
''',
}
