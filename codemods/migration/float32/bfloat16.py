"""Find code that CUDA's autocast runs in float16 even when it is asked for bfloat16.

A loop in bfloat16 has no loss scale, so the small gradients of such code would become zero.
"""

from __future__ import annotations

import ast
import re

from codemods.migration.obstacle import Obstacle
from codemods.program.program import Program
from codemods.program.syntax import argument

# Their threads inherit autocast's switch, but not its dtype. Libraries have subclasses.
_REPLICATING = re.compile(r"(?!.*Distributed).*DataParallel.*|data_parallel|parallel_apply")
# The classes that run on cuDNN. The cells do not.
_RECURRENT = ("GRU", "LSTM", "RNN", "RNNBase")
_UNSCALED = "in float16 with no loss scale"


def check_on_cuda(program: Program) -> None:
    _check_replicas(program)
    _check_recurrent_layers(program)


def _check_replicas(program: Program) -> None:
    for module in dict.fromkeys([*program.mentioning("Parallel"), *program.mentioning("parallel")]):
        for node in (*module.nodes(ast.Name), *module.nodes(ast.Attribute)):
            if _REPLICATING.fullmatch(name := program.qualified(node).rpartition(".")[2]):
                raise Obstacle(
                    node,
                    f"on several GPUs, {name} would run the model {_UNSCALED}; "
                    "use DistributedDataParallel, or --dtype float16",
                )


def _check_recurrent_layers(program: Program) -> None:
    reason = f"which cuDNN would run {_UNSCALED}; use --dtype float16"
    for node in (node for name in _RECURRENT for node in program.named(name)):
        if program.qualified(node):
            raise Obstacle(node, f"this is a recurrent layer, {reason}")
    for call in filter(None, map(program.call_of, program.named("getattr"))):
        owner, name = argument(call, "object", 0), argument(call, "name", 1)
        is_other = isinstance(name, ast.Constant) and name.value not in _RECURRENT
        if owner and program.qualified(owner) == "torch.nn" and not is_other:
            raise Obstacle(call, f"this may be a recurrent layer, {reason}")
