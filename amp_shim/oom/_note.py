"""The text of the out-of-memory note."""

import textwrap
from collections.abc import Iterator

from amp_shim import _command, memory
from amp_shim.oom import _fatal
from amp_shim.oom._diagnosis import Diagnosis, Verdict
from amp_shim.oom._failure import Phase

_WIDTH = 100


def write(step: int, diagnosis: Diagnosis) -> str:
    lines = [diagnosis.failure.headline(step), *_breakdown(diagnosis)]
    if _can_save_memory(diagnosis):
        lines[1:1] = [*_save_memory(), "The memory was taken by:"]
        lines.append("If --save-memory is not enough:")
    lines.append(textwrap.fill(_conclusion(diagnosis), _WIDTH))
    for remedy in _remedies(diagnosis):
        lines.append(textwrap.fill(remedy, _WIDTH, initial_indent="- ", subsequent_indent="  "))
    return "\n".join(lines)


def _can_save_memory(diagnosis: Diagnosis) -> bool:
    """Whether activations that wait for a backward pass are the cause, and could be dropped."""
    return (
        diagnosis.failure.phase in (Phase.FORWARD, Phase.BACKWARD)
        and diagnosis.verdict not in (Verdict.MODEL_TOO_LARGE, Verdict.UPDATE_TOO_LARGE)
        and diagnosis.training
        and not diagnosis.graph_in_eval_mode
        and not memory.is_installed()
        # On a GPU, what the program's own checkpoints keep can still go to the host.
        and not (diagnosis.checkpointing and diagnosis.failure.device.type == "cpu")
    )


def _save_memory() -> list[str]:
    lead = "Activations are the cause. To train with the same batch in less memory,"
    if _fatal.is_interactive():
        return [f"{lead} restart and begin with:", "    amp_shim.install(save_memory=True)"]
    if command := _command.under_launcher("--save-memory"):
        return [f"{lead} run:", f"    {command}"]
    return [f"{lead} put this before your command:", f"    {_command.launcher('--save-memory')}"]


def _size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def _breakdown(diagnosis: Diagnosis) -> Iterator[str]:
    def row(label: str, count: int, to_come: int | None = 0, source: str = "") -> str:
        line = f"  {label:<24}{_size(count):>11}"
        if to_come is None:
            return f"{line}  + an unknown amount from {source}"
        # An optimizer's step counters alone are not worth a remark.
        return (
            f"{line}  + {_size(to_come)} still to come from {source}" if to_come > 2**16 else line
        )

    usage = diagnosis.usage
    yield row("weights", usage.weights)
    if usage.masters:
        yield row("master weights", usage.masters)
    yield row("gradients", usage.gradients, usage.gradients_to_come, "backward")
    yield row("optimizer state", usage.state, diagnosis.state_to_come, "the first update")
    yield row("the rest (activations)", usage.rest)
    if diagnosis.failure.requested is not None:
        yield row("failed request", diagnosis.failure.requested)
    if diagnosis.room is not None:
        yield row("room for tensors", diagnosis.room.capacity)


def _conclusion(diagnosis: Diagnosis) -> str:
    fixed = f"weights, gradients and optimizer state alone need {_size(diagnosis.fixed)}"
    match diagnosis.verdict:
        case Verdict.MODEL_TOO_LARGE:
            return f"No batch size will fit: {fixed}."
        case Verdict.UPDATE_TOO_LARGE:
            temporaries = _size(diagnosis.update_temporaries)
            return f"No batch size will fit: {fixed}, and the update {temporaries} more."
        case Verdict.NO_BATCH_FITS:
            return (
                f"No batch size is likely to fit: {fixed}, which leaves too little for one "
                "example. Make the examples smaller, as by a shorter maximum length."
            )
        case Verdict.SMALLER_BATCH if not diagnosis.training:
            return f"Divide the evaluation batch size by {diagnosis.factor} (an estimate)."
        case Verdict.SMALLER_BATCH:
            return (
                f"Divide the batch size by {diagnosis.factor} (an estimate), and multiply the "
                f"gradient accumulation steps by {diagnosis.factor} to keep the effective batch."
            )
        case Verdict.UNKNOWN:
            return f"No batch factor can be estimated: {_obstacle(diagnosis)}. {_guess(diagnosis)}"


def _guess(diagnosis: Diagnosis) -> str:
    if diagnosis.failure.phase is None:
        return "Load or make less at once on this device, at the line that the traceback shows."
    if diagnosis.failure.phase is Phase.UPDATE:
        return "Train fewer parameters, or use an optimizer that needs less."
    if not diagnosis.training:
        return "Halve the evaluation batch size until it fits."
    return "Halve the batch size until it fits, and double the accumulation steps each time."


def _obstacle(diagnosis: Diagnosis) -> str:
    if diagnosis.room is None:
        return "it is not known how much memory was free"
    if diagnosis.failure.phase is None:
        return "the failure is not part of a training step"
    if diagnosis.failure.phase is Phase.UPDATE:
        return "the update's own memory does not depend on the batch"
    if diagnosis.state_to_come is None:
        return "it is not known how much state the optimizer will make"
    if diagnosis.demand is None:
        return "it is not known how much more the pass needed"
    return "even one example would not fit beside the other tensors"


def _remedies(diagnosis: Diagnosis) -> Iterator[str]:
    if diagnosis.room is None:
        return
    if diagnosis.verdict in (Verdict.MODEL_TOO_LARGE, Verdict.UPDATE_TOO_LARGE):
        yield from _model_remedies(diagnosis)
    elif diagnosis.failure.phase is Phase.UPDATE:
        yield from _update_remedies(diagnosis)
    elif diagnosis.failure.phase is not None:
        yield from _activation_remedies(diagnosis, diagnosis.room.capacity)

    room, requested = diagnosis.room, diagnosis.failure.requested
    if diagnosis.other > room.capacity / 4 and diagnosis.verdict is not Verdict.MODEL_TOO_LARGE:
        yield (
            f"{_size(diagnosis.other)} of the rest is in tensors outside this pass, such as a "
            "data set or results kept from earlier steps. Free them, or keep them elsewhere."
        )
    if requested and room.fragmented > max(requested, room.capacity / 10):
        yield (
            f"{_size(room.fragmented)} is reserved in pieces too small to use. Set "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )
    if room.elsewhere > max(2 * 2**30, room.capacity / 4):
        yield f"{_size(room.elsewhere)} of this GPU is taken outside PyTorch: see nvidia-smi."


def _model_remedies(diagnosis: Diagnosis) -> Iterator[str]:
    if diagnosis.verdict is Verdict.UPDATE_TOO_LARGE:
        yield from _update_remedies(diagnosis)
    state = diagnosis.usage.state + (diagnosis.state_to_come or 0)
    assert diagnosis.room is not None
    if diagnosis.fixed - state < diagnosis.room.capacity and state > diagnosis.fixed / 10:
        yield (
            f"The optimizer's state takes {_size(state)}. Shard it over several devices with "
            "ZeroRedundancyOptimizer, or use an optimizer with less, which trains differently."
        )
    yield "Train fewer parameters, or use a smaller model or a device with more memory."


def _update_remedies(diagnosis: Diagnosis) -> Iterator[str]:
    if diagnosis.multi_tensor_update and diagnosis.update_temporaries:
        yield (
            f"The update makes {_size(diagnosis.update_temporaries)} of temporaries. Pass "
            "foreach=False to the optimizer to make them one tensor at a time."
        )
    if diagnosis.failure.phase is Phase.UPDATE and diagnosis.usage.activations > (
        diagnosis.failure.requested or 0
    ):
        yield (
            f"{_size(diagnosis.usage.activations)} of activations outlive the backward pass. "
            "Delete the model's outputs before the update, and drop any retain_graph=True."
        )


def _activation_remedies(diagnosis: Diagnosis, capacity: int) -> Iterator[str]:
    if diagnosis.graph_in_eval_mode:
        yield (
            "The model is in eval mode, yet keeps activations for a backward pass. If this is "
            "evaluation, run it under torch.no_grad()."
        )
    gradients = diagnosis.usage.gradients
    if diagnosis.zero_filled_gradients and gradients > capacity / 20:
        yield (
            f"The gradients hold {_size(gradients)} of zeros. Without accumulation, "
            "zero_grad(set_to_none=True) frees them for the forward pass."
        )
    if diagnosis.usage.rest - diagnosis.other < capacity / 4:
        return
    if diagnosis.training and memory.is_installed() and not diagnosis.checkpointing:
        yield (
            "--save-memory was recomputing no block. Put torch.utils.checkpoint around the parts "
            "that keep the most."
        )
    if diagnosis.failure.device.type == "cuda" and not diagnosis.half_precision:
        yield "The activations are float32. Mixed precision makes most of them half the size."
