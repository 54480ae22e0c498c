"""Puts the measurements together, and estimates by how much the batch must shrink."""

import enum
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_shim import memory
from amp_shim._graph import graph_nodes, leaves
from amp_shim.oom import _fatal, _rehearsal, _room, _usage
from amp_shim.oom._failure import Call, Failure, Phase
from amp_shim.oom._rehearsal import Demand, Update
from amp_shim.oom._room import Room
from amp_shim.oom._tensors import storages, tensors_in
from amp_shim.oom._usage import Program, Snapshot, Usage

_LARGEST_FACTOR = 4096


class Verdict(enum.Enum):
    SMALLER_BATCH = enum.auto()
    MODEL_TOO_LARGE = enum.auto()
    UPDATE_TOO_LARGE = enum.auto()
    NO_BATCH_FITS = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Diagnosis:
    failure: Failure
    usage: Usage
    room: Room | None
    # None where an optimizer has yet to make its state and we could not tell how large it is.
    state_to_come: int | None
    update_temporaries: int
    demand: Demand | None
    rows: int | None
    # Memory outside the failed call that does not seem to depend on the batch.
    other: int
    training: bool
    graph_in_eval_mode: bool
    half_precision: bool
    checkpointing: bool
    zero_filled_gradients: bool
    multi_tensor_update: bool

    @property
    def fixed(self) -> int:
        """What training needs at any batch size. Accumulating keeps the gradients throughout."""
        usage = self.usage
        gradients = usage.gradients + usage.gradients_to_come
        return usage.weights + usage.masters + gradients + usage.state + (self.state_to_come or 0)

    @property
    def factor(self) -> int | None:
        """The least convenient factor by which to divide the batch so that it fits."""
        if self.room is None or self.demand is None:
            return None
        budget = self.room.capacity - self.fixed - self.other
        for factor in _factors(self.rows):
            # A single example is worth a try even with nothing to spare.
            share = 1 if factor == self.rows else self.room.dependable_share
            if self.demand.peak(factor) <= share * budget:
                return factor
        return None

    @property
    def verdict(self) -> Verdict:
        if self.room is None:
            return Verdict.UNKNOWN
        spare = self.room.capacity + self.room.fragmented - self.fixed
        if spare < 0:
            return Verdict.MODEL_TOO_LARGE
        if spare < self.update_temporaries:
            return Verdict.UPDATE_TOO_LARGE
        if self.demand is None or self.state_to_come is None:
            return Verdict.UNKNOWN
        if self.factor is not None:
            return Verdict.SMALLER_BATCH
        smallest = self.demand.peak(self.rows or _LARGEST_FACTOR)
        return Verdict.NO_BATCH_FITS if smallest > spare else Verdict.UNKNOWN


def _factors(rows: int | None) -> list[int]:
    """Those that divide the batch, so that accumulation restores it exactly, or powers of two."""
    powers = [2**exponent for exponent in range(1, _LARGEST_FACTOR.bit_length())]
    if rows is None:
        return powers
    divisors = [factor for factor in range(2, rows + 1) if rows % factor == 0]
    # An awkward batch size has few divisors, and the next one may be needlessly large.
    gaps = [p for p in powers if p < rows and not any(p <= d < 2 * p for d in divisors)]
    return sorted(divisors + gaps)


def diagnose(failure: Failure, watched: list[object], reserve: int) -> Diagnosis:
    """``reserve`` is memory that is free now and was not when the program failed."""
    device = failure.device
    # Asked first, because measuring takes memory too.
    free, idle = memory.free_on_host(), _room.idle_in_heap()
    program = _usage.find_program(watched)
    before = _usage.measure(program, device)
    if failure.phase is None and before.in_graphs and _in_loss(failure):
        failure = replace(failure, phase=Phase.FORWARD)
    room = _room.on_gpu(failure)
    if device.type == "cpu" and free is not None:
        room = _room.on_host(before.usage.total + max(0, free - reserve) + idle)

    call = failure.take_call() if failure.phase is Phase.FORWARD else None
    rows = _rows(call)
    after = _usage.measure(program, device, rows) if call else before
    made_graph = before.in_graphs > after.in_graphs
    training = call is None or made_graph or _goes_on_training(call, program)
    half = _half_dtype(before, after)
    if call is not None:
        demand = _demand_of_call(call, program, device, half, training)
        demand = demand and demand.plus(after.usage.activations)
    else:
        demand = _demand_without_call(program, failure, before.usage, room)
    state_to_come, temporaries = _next_update(program, device)
    return Diagnosis(
        failure,
        before.usage,
        room,
        state_to_come,
        temporaries,
        demand,
        rows,
        other=after.usage.other,
        training=training,
        graph_in_eval_mode=call is not None and made_graph and not call.module.training,
        half_precision=half is not None,
        checkpointing=before.checkpointing,
        zero_filled_gradients=failure.phase is Phase.FORWARD and _zero_filled(program.trained),
        multi_tensor_update=_multi_tensor(program, device),
    )


def _in_loss(failure: Failure) -> bool:
    """With a graph alive and no module running, an operator outside the loader is the loss."""
    modules = [frame.f_globals.get("__name__", "") for frame in failure.frames]
    return not any(name.startswith(("torch.utils.data", "torch.serialization")) for name in modules)


def _rows(call: Call | None) -> int | None:
    """The leading dimension, if the call's tensors agree on it."""
    tensors = tensors_in((call.args, call.kwargs)) if call else []
    leading = {len(tensor) for tensor in tensors if tensor.dim()}
    # A list of tensors is often one tensor for each example, which has no batch dimension.
    listed = call and any(isinstance(arg, list) for arg in (*call.args, *call.kwargs.values()))
    return leading.pop() if len(leading) == 1 and not listed else None


def _goes_on_training(call: Call, program: Program) -> bool:
    """For a call that failed before it had made any graph."""
    if any(tensor.grad_fn is not None for tensor in tensors_in((call.args, call.kwargs))):
        return True
    return call.module.training and bool(program.trained)


def _half_dtype(before: Snapshot, after: Snapshot) -> torch.dtype | None:
    """The half precision that the pass computed in. Any ``with autocast`` has ended by now."""
    used = before.saved_dtypes | set(before.tensors_by_dtype - after.tensors_by_dtype)
    return next((dtype for dtype in _usage.HALF if dtype in used), None)


def _demand_of_call(
    call: Call, program: Program, device: torch.device, half: torch.dtype | None, training: bool
) -> Demand | None:
    if _fatal.is_interactive():  # A rehearsal could leave fake tensors in a model that lives on.
        return None
    weights = list(call.module.parameters())
    upstream = leaves(graph_nodes(tensors_in((call.args, call.kwargs))))
    if training and not _covers(program, weights + upstream):
        return None
    spread = {tensor.device for tensor in weights} - {device}
    if spread or (isinstance(call.module, nn.DataParallel) and len(call.module.device_ids) > 1):
        return None
    casts = half is not None and not any(weight.dtype == half for weight in weights)
    autocast = torch.autocast(device.type, half, enabled=casts, cache_enabled=False)
    return _rehearsal.rehearse_pass(call, training, autocast)


def _covers(program: Program, reached: list[Tensor]) -> bool:
    """Whether the step ends with these weights. If more models follow, we cannot size them."""
    missed = set(program.trained) - set(reached)
    return sum(p.numel() for p in missed) <= 0.1 * sum(p.numel() for p in program.trained)


def _demand_without_call(
    program: Program, failure: Failure, usage: Usage, room: Room | None
) -> Demand | None:
    """A bound for failures that come after the model's forward pass, whose inputs are gone."""
    if room is None or failure.requested is None or not program.trained:
        return None
    if failure.phase is Phase.BACKWARD:
        # The forward pass fitted, so it took no more than was free. The operator that failed
        # holds its incoming gradient and a temporary beside its result.
        resident = usage.weights + usage.masters + usage.state + usage.other
        return Demand([(0, room.capacity - resident + 3 * failure.requested)])
    if failure.phase is Phase.FORWARD:
        if not _covers(program, leaves(graph_nodes(_usage.alive(Tensor)))):
            return None
        # A loss makes a tensor or two of this size, and as many again in backward.
        return Demand([(0, usage.activations + 4 * failure.requested)])
    return None


def _next_update(program: Program, device: torch.device) -> tuple[int | None, int]:
    """The state that optimizers have yet to make, and the temporaries of the largest step."""
    to_come, temporaries, known = 0, 0, True
    for optimizer in program.optimizers:
        # Stepping a wrapper would step the real optimizer inside it, which has its own turn here.
        if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
            continue
        made = sum(storages(tensors_in(list(optimizer.state.values())), device).values())
        update = _rehearsal.rehearse_update(optimizer, device)
        known = known and (update is not None or made > 0)
        update = update or Update(made, 0)
        to_come += max(0, update.state - made)
        temporaries = max(temporaries, update.temporaries)
    return to_come if known else None, temporaries


def _zero_filled(params: list[Tensor]) -> bool:
    grads = [param.grad for param in params if param.grad is not None and not param.grad.is_sparse]
    try:
        return bool(grads) and not any(grad.any() for grad in grads)
    except RuntimeError:  # Even a scalar can be too much for a full device.
        return False


def _multi_tensor(program: Program, device: torch.device) -> bool:
    return any(
        group["foreach"] or (group["foreach"] is None and device.type == "cuda")
        for optimizer in program.optimizers
        for group in optimizer.param_groups
        if "foreach" in group and not group.get("fused")
    )
