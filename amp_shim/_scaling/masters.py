"""O2: float32 master copies, which the optimizer updates in place of half-precision weights.

As in apex, ``param_groups`` holds the model's own weights until the masters are first needed, so
whatever a script does to either before training happens to both.
"""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook

from amp_shim import _process, _torch
from amp_shim._policy import LOW_PRECISION
from amp_shim._process import Change
from amp_shim._scaling import distributed, pairs
from amp_shim._scaling.pairs import Pair

# The key of a saved parameter group that holds its masters, by position. In a group it survives
# a load into an optimizer that has yet to go through `initialize`.
SAVED = "amp_master_weights"


class Masters:
    """The master weights of one optimizer. If not ``enabled``, there are never any."""

    def __init__(self, optimizer: Any, enabled: bool) -> None:
        self._optimizer = optimizer
        self.enabled = enabled
        self.pairs: dict[int, Pair] = {}  # By id of the master.
        self._reserved: list[Pair] = []
        self._versions: list[int] = []
        self._norms: Tensor | None = None
        # Each weight's greatest magnitude in the passes since the last step, if there were any.
        self._peaks: Tensor | None = None
        self._warned = False
        self._has_trained = False

    def weight_of(self, param: Tensor) -> Tensor:
        """The tensor in the model that an entry of ``param_groups`` stands for."""
        pair = self.pairs.get(id(param))
        return param if pair is None else pair.weight

    def reserve(self, originals: dict[int, Tensor]) -> None:
        """Keep the values of weights that have just been rounded. Their entries are used up."""
        for params, index in self._places_without_masters():
            weight = params[index]
            if id(weight) in originals or (pair := pairs.find(weight)) is None:
                pair = pairs.make(weight, originals.pop(id(weight), weight))
            self._reserved.append(pair)

    def follow_model(self) -> None:
        """Catch up with weights that are new, frozen, unfrozen or moved. This never syncs."""
        if not self.enabled:
            return
        arrived = self._swap_in()
        for pair in self.pairs.values():
            pair.follow_flags()
            pair.follow_layout()
            if pair.out_of_date:
                self._lay_out_state(pair)
        for pair in arrived:
            _begin_use(pair)
        if arrived:
            self._remember_weights()

    def _places_without_masters(self) -> list[tuple[list[Tensor], int]]:
        return [
            (group["params"], index)
            for group in self._optimizer.param_groups
            for index, param in enumerate(group["params"])
            if param.dtype in LOW_PRECISION and param.requires_grad
        ]

    def _swap_in(self) -> list[Pair]:
        """Replace each trainable half-precision weight in ``param_groups`` with its master."""
        arrived, state = [], self._optimizer.state
        if (places := self._places_without_masters()) and (edited := self.edited()) is not None:
            self.take_edits(edited.tolist())
        for params, index in places:
            pair = pairs.find(params[index]) or pairs.make(params[index], params[index])
            params[index] = pair.master
            self.pairs[id(pair.master)] = pair
            if pair.weight in state:
                state[pair.master] = state.pop(pair.weight)
                self._lay_out_state(pair)
            arrived.append(pair)
        self._reserved.clear()
        return arrived

    def _lay_out_state(self, pair: Pair) -> None:
        state, weight = self._optimizer.state.get(pair.master, {}), pair.weight
        for key, value in state.items():
            if isinstance(value, Tensor) and value.is_floating_point() and key != "step":
                dense = value.shape == weight.shape and not value.is_sparse
                wanted = (weight.device, torch.float32, weight.stride())
                if dense and (value.device, value.dtype, value.stride()) != wanted:
                    state[key] = pair.laid_out(value)

    # --- Values ---

    def edited(self) -> Tensor | None:
        """For each weight, whether the script has written to it since it matched its master.

        Comparing weights with masters cannot tell which side was written, and scripts write to
        both. Version counters miss writes through ``.data``, so the norms are compared too.
        """
        if self._norms is None:
            return None
        norms = self._weight_norms(2)
        edited = norms.ne(self._norms.to(norms.device))
        for index, version in enumerate(_torch.versions(self._weights())):
            if version != self._versions[index]:
                edited[index].fill_(True)
        return edited

    def take_edits(self, edited: Sequence[int]) -> None:
        """Adopt the values of these weights, and of those that have been loaded."""
        if any(edited):
            peaks = self._higher_peaks()
            for pair, peak, written in zip(self.pairs.values(), peaks, edited, strict=True):
                if written and not pair.out_of_date:
                    # Adding noise and taking it off again leaves rounding errors of this size.
                    # Adopted at every step, they would drown the updates.
                    pair.take_weight(tolerance=2 * torch.finfo(pair.weight.dtype).eps * peak)
            self._remember_weights()
        for pair in self.pairs.values():
            if pair.out_of_date:
                pair.take_weight()

    def begin_pass(self) -> None:
        self._has_trained = True
        self.follow_model()
        self.drop_cleared_gradients()
        if self.pairs:
            self._peaks = self._higher_peaks()

    def refresh(self) -> None:
        """Make the masters fit to be read. Between backward and step this never syncs."""
        self.follow_model()
        self.drop_cleared_gradients()
        edited = self.edited() if self._peaks is None else None
        self.take_edits([] if edited is None else edited.tolist())

    @contextlib.contextmanager
    def handed_out(self) -> Iterator[None]:
        """The script gets the masters. Before training, what it writes must reach the model.

        apex had no masters yet, and handed out the weights. A loop over them has written by the
        end of this block, and a script that keeps them by its next call of a module.
        """
        self.refresh()
        is_early = bool(self.pairs) and not self._has_trained
        if is_early:
            _process.apply(f"masters/handed out/{id(self)}", self._await_forward)
        try:
            yield
        finally:
            if is_early:
                self._pass_on_writes()

    def _await_forward(self, change: Change) -> None:
        def before_forward(*_: object) -> None:
            if not torch.compiler.is_compiling():
                _process.undo(f"masters/handed out/{id(self)}")
                self._pass_on_writes()

        change.callback(register_module_forward_pre_hook(before_forward).remove)

    def _pass_on_writes(self) -> None:
        if not self._has_trained:
            self.refresh()  # A write to the weights themselves comes first.
            self.copy_to_model()

    def copy_to_model(self) -> None:
        if self.pairs:
            # Through .data, as in apex, so that a retained graph can still run backward.
            weights = [weight.data for weight in self._weights()]
            with torch.no_grad():
                _torch.foreach_copy_(weights, [pair.master for pair in self.pairs.values()])
            self._remember_weights()

    def _weights(self) -> list[Tensor]:
        return [pair.weight for pair in self.pairs.values()]

    def _remember_weights(self) -> None:
        self._versions, self._norms = _torch.versions(self._weights()), self._weight_norms(2)

    def _higher_peaks(self) -> Tensor:
        peaks = self._weight_norms(math.inf)
        if self._peaks is None or self._peaks.shape != peaks.shape:
            return peaks
        return peaks.maximum(self._peaks.to(peaks.device))

    @torch.no_grad()
    def _weight_norms(self, order: float) -> Tensor:
        weights = [weight if weight.numel() else weight.new_zeros(1) for weight in self._weights()]
        norms = _torch.foreach_norm(weights, order, dtype=torch.float32)
        return torch.stack([norm.to(norms[0].device) for norm in norms])

    # --- Checkpoints ---

    def saved(self) -> list[dict[str, Any]]:
        """For each parameter group, what to add to it in a checkpoint."""
        self.follow_model()
        by_group = (
            {i: self.pairs[id(p)] for i, p in enumerate(group["params"]) if id(p) in self.pairs}
            for group in self._optimizer.param_groups
        )
        return [
            {SAVED: {i: pair.precise_values() for i, pair in found.items()}} if found else {}
            for found in by_group
        ]

    @torch.no_grad()
    def restore(self) -> None:
        """Take the masters that a load has left in the groups. The weights have the last word."""
        for group in self._optimizer.param_groups:
            saved = group.pop(SAVED, {})
            for index, param in enumerate(group["params"] if self.enabled else ()):
                pair = self.pairs.get(id(param)) or pairs.find(param)
                if pair is not None and index in saved and saved[index].shape == pair.master.shape:
                    pair.master.copy_(saved[index])
                    pair.out_of_date = pair.shared = True

    # --- Gradients ---

    def await_gradients(self) -> None:
        """Note that the next step needs the masters' gradients, unless the script clears them."""
        for pair in self.pairs.values():
            if pair.master.grad is not None:
                pair.awaited_by.add(id(self))
                # Otherwise a weight that the last pass did not reach would look cleared.
                if pair.weight.grad is None:
                    pair.weight.grad = torch.zeros_like(pair.master.grad, dtype=pair.weight.dtype)

    def drop_cleared_gradients(self) -> None:
        """Carry a script's ``weight.grad = None`` over to the masters."""
        for pair in self.pairs.values():
            if pair.awaited_by and pair.weight.grad is None:
                pair.drop_gradient()

    def check_gradients(self) -> None:
        """Before a step, speak up about work on the weights' gradients, which it will not read."""
        changed = [pair for pair in self.pairs.values() if pair.gradient_was_changed()]
        if not changed:
            return
        if all(pair.master.grad is None for pair in self.pairs.values()):
            if any(pair.weight.grad is not None and pair.weight.grad.any() for pair in changed):
                raise RuntimeError(
                    "This step would train nothing: with master weights, gradients reach the "
                    "optimizer only through amp.scale_loss. Replace loss.backward() with "
                    "`with amp.scale_loss(loss, optimizer) as scaled: scaled.backward()`."
                )
        elif not self._warned and any(pair.awaited_by for pair in changed):
            self._warned = True
            warnings.warn(
                "The gradients of the model's half-precision weights were changed after "
                "amp.scale_loss. As in apex, that has no effect: the optimizer reads those of the "
                "master weights. Clip amp.master_params(optimizer) instead of model.parameters(), "
                "and run every backward pass inside amp.scale_loss.",
                stacklevel=6,
            )

    def end_step(self) -> None:
        self._peaks = None
        for pair in self.pairs.values():
            pair.awaited_by.discard(id(self))
            if not pair.awaited_by:
                pair.master.grad = None

    def zero_grad(self, set_to_none: bool) -> None:
        for pair in self.pairs.values():
            pair.drop_gradient()
            if set_to_none:
                pair.weight.grad = None
            elif pair.weight.grad is not None:
                pair.weight.grad.detach().zero_()


@torch.no_grad()
def _begin_use(pair: Pair) -> None:
    if pair.in_use:
        return
    pair.in_use = True
    if distributed.has_peers() and not pair.shared:
        # The script makes its ranks agree in its own way, which knows the rounded weights only.
        pair.master.copy_(pair.weight)
        pair.loaded = None
    pair.take_weight()
