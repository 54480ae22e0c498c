"""What an expression does: run a model, compute, read gradients, or only move and count data."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator, Sequence

from codemods.migration.apex.setups import Setup, items
from codemods.program.calls import Calls
from codemods.program.scopes import Function
from codemods.program.syntax import (
    Loop,
    arguments,
    expressions,
    is_constant,
    last_name,
    receiver,
    root,
)
from codemods.program.values import Flow

#: Tensor methods that return the same numbers in the same dtype.
RESHAPES = frozenset(
    """clone contiguous cpu cuda detach expand expand_as flatten flip permute pin_memory repeat
    reshape squeeze t to transpose unsqueeze view view_as""".split()
)
_UNAFFECTED = RESHAPES | frozenset(
    """any append arange argmax as_tensor bool cat chunk clamp clamp_ copy_ dim double empty eval
    extend fill_ float format from_numpy full full_like get half int isfinite isinf isnan item items
    keys long max mean min named_parameters next no_grad numel numpy ones ones_like parameters pop
    rand randint randn randn_like randperm requires_grad_ set_epoch size split stack tensor tolist
    train type type_as update values zero_ zero_grad zeros zeros_like""".split()
)
_NO_TENSORS = sys.stdlib_module_names | {"numpy", "tqdm", "wandb"}
_BOOKKEEPER = re.compile(r"(?i)tokenizer|logger|writer|meter|timer|bar$")
#: Ops that refuse mixed dtypes, or that autocast keeps in fp32 because fp16 would overflow.
_SENSITIVE = re.compile(
    r"(?:matmul|mm|mv|einsum|linear|conv\w*d|\w*softmax|\w+_loss|\w*cross_entropy\w*|kl_div|exp|pow"
    r"|grid_sample|cdist|cosine_similarity|layer_norm|dot)\Z"
)
_LOGS = re.compile(
    r"(?:abs|add|add_\w+|debug|eq|error|flush|get_\w*lr|info|join|log|log_\w+|norm|print|record|set_\w+"
    r"|sigmoid|std|step|step_update|sum|topk|warn|warning|write)\Z"
)
_WRAPPERS = re.compile(r"DataParallel|DDP|convert_sync|compile\Z|deepcopy")
EVALUATES = re.compile(r"(?i)eval|valid|test|predict|infer|sampl|generat|(?:\b|_)val(?:\b|_)")
NO_GRAD = ("no_grad", "inference_mode")
_RUNS = re.compile(r"forward|generate|encode|decode|predict|infer|sample")
_ABOUT_GRADIENTS = re.compile(
    r"(?i)clip_?(?:grad|by|norm|value)|grad(?:ient)?s?(?:_|\Z)|master_params"
)
_NOT_A_READ = re.compile(r"(?:zero|no|enable|requires|retain|set|is)_grad")
_MAKES_INPUT = ("Variable", "requires_grad_", "zeros_like", "detach")


class Operations:
    def __init__(self, calls: Calls, setups: Sequence[Setup]) -> None:
        self.calls, self.program = calls, calls.program
        self.setup_calls = [setup.call for setup in setups]
        self.model_lists = [items(setup.models) for setup in setups]
        self.models = Flow(calls, self._same_model)
        for setup in setups:
            for index, node in enumerate(items(setup.models)):
                place = () if node is setup.models else (index,)
                self.models.add(setup.call, (0, *place) if setup.optimizers else place)
                while last_name(node) in RESHAPES and isinstance(node, ast.Call):
                    node = receiver(node) or node.func
                for source in [node, *calls.sources(node)]:
                    if not isinstance(source, ast.Constant):
                        self.models.add(source)

    def _same_model(self, node: ast.expr) -> ast.expr | None:
        program = self.program
        parent = program.parent(node)
        if isinstance(parent, ast.Attribute):
            if parent.attr in ("cpu", "cuda", "eval", "float", "to", "train"):
                return program.call_of(parent)
            return parent if parent.attr == "module" else None
        call = program.call_around(node)
        name = call and (program.qualified(call.func) or last_name(call))
        return call if name and _WRAPPERS.search(name) else None

    def is_forward(self, node: ast.expr) -> bool:
        """Whether it runs a model that went through ``initialize``."""
        if not isinstance(node, ast.Call):
            return False
        is_method = receiver(node) in self.models.holders and _RUNS.match(last_name(node))
        return node.func in self.models.holders or bool(is_method and arguments(node))

    def runs(self) -> Iterator[ast.Call]:
        """Every call of the models, but for those inside another module's ``forward``."""
        program = self.program
        for holder in self.models.holders:
            call = program.call_of(holder) or program.call_of(program.parent(holder) or holder)
            is_in_module = getattr(program.routine(holder), "name", "") == "forward"
            if call and self.is_forward(call) and not is_in_module:
                yield call

    def is_opaque(self, node: ast.expr) -> bool:
        """Whether it calls a value, such as a module or a callback, and not a known function."""
        if not isinstance(node, ast.Call) or self.calls.targets(node):
            return False
        program, func = self.program, node.func
        if isinstance(func, ast.Attribute):
            return program.instance_of(func.value) is not None and func.attr not in _UNAFFECTED
        bindings = program.definitions(func)
        is_variable = any(not isinstance(b, Function | ast.ClassDef) for b in bindings)
        return is_variable or not isinstance(func, ast.Name)

    def is_sensitive(self, node: ast.expr) -> bool:
        """Whether an fp16 input may make it fail or overflow outside autocast."""
        if isinstance(node, ast.BinOp):
            return isinstance(node.op, ast.MatMult)
        if self.is_forward(node) or self.is_opaque(node):
            return True
        is_op = isinstance(node, ast.Call) and not self._holds_no_tensors(node)
        return is_op and bool(_SENSITIVE.match(last_name(node)))

    def computes(self, node: ast.expr) -> bool:
        """Whether autocast may change what it does. In doubt, it may."""
        if isinstance(node, ast.BinOp):
            return isinstance(node.op, ast.MatMult | ast.Pow)
        if not isinstance(node, ast.Call) or self._holds_no_tensors(node):
            return False
        if self.is_sensitive(node):
            return True
        name = last_name(node)
        is_class = name[:1].isupper()
        return not (name in _UNAFFECTED or is_class or self.calls.targets(node))

    def is_bookkeeping(self, call: ast.Call) -> bool:
        """Whether it is known to do no more than log, count, schedule or handle a tensor."""
        name = last_name(call)
        is_torch = self.program.qualified(call.func).startswith("torch.")
        is_known = name in _UNAFFECTED or _SENSITIVE.match(name) or _LOGS.match(name)
        return bool(is_torch or is_known) or self._holds_no_tensors(call)

    def interruption(self, statement: ast.stmt) -> ast.expr | None:
        """What must not happen under autocast, which would cast it or outlive the block."""
        pauses = (n for n in expressions(statement) if isinstance(n, ast.Yield | ast.YieldFrom))
        return next(pauses, None) or self.calls.does(statement, self.is_update)

    def is_update(self, node: ast.expr) -> bool:
        name = last_name(node)
        return isinstance(node, ast.Call) and (
            node in self.setup_calls
            or name in ("backward", "scale_loss")
            or (name == "step" and not arguments(node))
            or self.program.qualified(node.func) == "torch.autograd.grad"
        )

    def reads_gradients(self, node: ast.expr) -> bool:
        name = last_name(node)
        if isinstance(node, ast.Attribute):
            is_read = name in ("grad", "_grad") and not is_constant(
                self.calls.program.assigned(node), None
            )
            return is_read and not self._is_input(node.value) and not self.program.qualified(node)
        if not isinstance(node, ast.Call) or self.calls.targets(node):
            return False
        if name in ("getattr", "attrgetter"):
            return any(is_constant(argument, "grad") for argument in node.args)
        is_autograd = self.program.qualified(node.func).startswith("torch.autograd")
        return bool(_ABOUT_GRADIENTS.search(name)) and not (_NOT_A_READ.match(name) or is_autograd)

    def _is_input(self, tensor: ast.expr) -> bool:
        """The gradient of a tensor that no optimizer holds stays scaled, under apex too."""
        made = self.calls.sources(tensor)
        is_fresh = bool(made) and all(last_name(node) in _MAKES_INPUT for node in made)
        in_loop = (any(isinstance(n, Loop) for n in self.program.ancestors(node)) for node in made)
        return is_fresh and all(in_loop)

    def _holds_no_tensors(self, call: ast.Call) -> bool:
        library = self.program.qualified(root(call)).partition(".")[0]
        name = self.program.qualified(call.func)
        is_plumbing = name.startswith(("torch.autograd.", "torch.cuda.", "torch.distributed."))
        is_bookkeeper = _BOOKKEEPER.search(last_name(receiver(call)))
        is_library = library in _NO_TENSORS and bool(name)
        return is_library or is_plumbing or bool(is_bookkeeper)
