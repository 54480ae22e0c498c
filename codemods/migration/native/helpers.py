"""The functions that a rewrite may add to the user's file, as templates.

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
    "in_float32": '''\
def $name(function):
    """Keep a function out of autocast, and give it float32 tensors."""

    def wrapper(*args, **kwargs):
        with $autocast_off:
            return function(*$to_float32(args), **$to_float32(kwargs))

    return wrapper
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
    # A subclass, because DataParallel's replicas would call a replaced `forward` on the original.
    "autocast_forward": '''\
def $name(model, enabled=True):
    """Make a model run under autocast and return float32, so that the loss stays in float32."""

    def forward(self, *args, **kwargs):
        with $autocast:
            return $to_float32(cls.forward(self, *args, **kwargs))

    cls = type(model)
    if enabled:
        model.__class__ = type(cls.__name__, (cls,), {"forward": forward})
    return model
''',
    "EagerGradScaler": '''\
class $name($GradScaler):
    """Unscales after every backward pass, so that any code may use the gradients before a step."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.overflowed = set()

    def backward(self, loss, *optimizers, **kwargs):
        if not self.is_enabled():
            loss.backward(**kwargs)
            return
        params = {o: [p for g in o.param_groups for p in g["params"]] for o in optimizers}
        earlier = {p: p.grad for o in optimizers for p in params[o] if p.grad is not None}
        for p in earlier:
            p.grad = None
        self.scale(loss).backward(**kwargs)
        reached = [o for o in optimizers if any(p.grad is not None for p in params[o])]
        for optimizer in reached:
            self.unscale_(optimizer)
        if reached:
            scale = self.get_scale()
            self.update()
            if self.get_scale() < scale:
                self.overflowed.update(optimizers)
        for p, grad in earlier.items():
            p.grad = grad if p.grad is None else grad + p.grad

    def step(self, optimizer):
        """Skip the step if a backward pass has overflowed since the last one."""
        if optimizer in self.overflowed:
            self.overflowed.remove(optimizer)
            return None
        return optimizer.step()
''',
    "scale_options": '''\
def $name(loss_scale):
    """GradScaler's options for a loss scale that is a number, "dynamic" or None."""
    if loss_scale in (None, "dynamic"):
        return {}
    return {"init_scale": float(loss_scale), "growth_interval": 2**31 - 1}
''',
    "load_scaler_state": '''\
def $name(scaler, state):
    """Resume the loss scale from a GradScaler's checkpoint, or from one made with apex."""
    if "loss_scaler0" in state:
        old = state["loss_scaler0"]
        state = {"scale": float(old["loss_scale"]), "_growth_tracker": old["unskipped"]}
    scaler.load_state_dict({**scaler.state_dict(), **state})
''',
}
