"""O2: float32 master copies, which the optimizer updates in place of half-precision weights."""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amp_shim import _distributed, _torch
from amp_shim._patches import replace
from amp_shim._policy import LOW_PRECISION


@dataclasses.dataclass(eq=False)
class Pair:
    """A model's weight and its master. Optimizers that share the weight share the pair."""

    weight: Tensor
    master: Tensor
    # The ids of the `Masters` whose step has yet to use the master's gradient.
    awaited_by: set[int] = dataclasses.field(default_factory=set)

    def drop_gradient(self) -> None:
        self.master.grad = None
        self.awaited_by.clear()


# By id of the weight. A pair keeps its weight alive, so an id here is never reused.
_pairs: weakref.WeakValueDictionary[int, Pair] = weakref.WeakValueDictionary()
_undo = contextlib.ExitStack()


def watch_zero_grad() -> None:
    """Make ``zero_grad`` reach the masters from any module: a model, a part of it or a wrapper.

    With ``set_to_none=False`` it leaves no trace that could be told from gradient clipping.
    """
    unwatch_zero_grad()
    original = nn.Module.zero_grad

    @functools.wraps(original)
    def zero_grad(self: nn.Module, set_to_none: bool = True) -> None:
        original(self, set_to_none)
        for weight in self.parameters():
            if (pair := _pairs.get(id(weight))) is not None:
                pair.drop_gradient()

    _undo.callback(replace(nn.Module, "zero_grad", zero_grad))


def unwatch_zero_grad() -> None:
    _undo.close()


class Masters:
    """The master weights of one optimizer."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.pairs: dict[int, Pair] = {}  # By id of the master.
        self._in_use = False
        self._versions: list[int] = []
        self._norms: Tensor | None = None

    def weight_of(self, param: Tensor) -> Tensor:
        """The tensor in the model that an entry of ``param_groups`` stands for."""
        pair = self.pairs.get(id(param))
        return param if pair is None else pair.weight

    def swap_in(self, originals: dict[int, Tensor] | None = None) -> None:
        """Replace each trainable half-precision weight in ``param_groups`` with its master.

        ``originals`` holds, by id, the values of weights that have just been rounded. Those
        weights get new masters, and their entries are used up.
        """
        places = [
            (group["params"], index)
            for group in self._optimizer.param_groups
            for index, param in enumerate(group["params"])
            if param.dtype in LOW_PRECISION and param.requires_grad
        ]
        if not places:
            return
        if (edited := self.edited()) is not None:
            self.take_edits(edited.tolist())
        state = self._optimizer.state
        for params, index in places:
            pair = _pair_for(params[index], originals or {})
            params[index] = pair.master
            self.pairs[id(pair.master)] = pair
            if pair.weight in state:
                state[pair.master] = state.pop(pair.weight)
        if self._in_use:
            self._remember_weights()

    # --- Values ---

    @torch.no_grad()
    def begin_use(self) -> None:
        """Catch up with whatever happened to the model between ``initialize`` and training."""
        if self._in_use:
            return
        self._in_use = True
        if _distributed.has_peers():
            # DDP broadcasts the rounded weights only, so they are all that ranks agree on.
            for pair in self.pairs.values():
                pair.master.copy_(pair.weight)
        self.take_edits([True] * len(self.pairs))

    def edited(self) -> Tensor | None:
        """For each weight, whether the script has written to it since it matched its master.

        Comparing weights with masters cannot tell which side was written, and scripts write to
        both. Version counters miss writes through ``.data``, so the norms are compared too.
        """
        if self._norms is None:
            return None
        edited = self._current_norms().ne(self._norms)
        for index, version in enumerate(_torch.versions(self._weights())):
            if version != self._versions[index]:
                edited[index].fill_(True)
        return edited

    @torch.no_grad()
    def take_edits(self, edited: Sequence[int]) -> None:
        """Adopt these weights' values. A master that rounds to its weight keeps its precision."""
        if any(edited):
            for pair in itertools.compress(self.pairs.values(), edited):
                weight, master = pair.weight, pair.master
                master.copy_(master.where(master.to(weight.dtype) == weight, weight))
            self._remember_weights()

    def refresh(self) -> None:
        """Make the masters fit to be read. Between backward and step this never syncs."""
        self.begin_use()
        self.drop_cleared_gradients()
        mid_step = any(pair.awaited_by for pair in self.pairs.values())
        if not mid_step and (edited := self.edited()) is not None:
            self.take_edits(edited.tolist())

    @torch.no_grad()
    def copy_to_model(self) -> None:
        if self.pairs:
            _torch.foreach_copy_(self._weights(), [pair.master for pair in self.pairs.values()])
            self._remember_weights()

    def _weights(self) -> list[Tensor]:
        return [pair.weight for pair in self.pairs.values()]

    def _remember_weights(self) -> None:
        if self.pairs:
            self._versions, self._norms = _torch.versions(self._weights()), self._current_norms()

    @torch.no_grad()
    def _current_norms(self) -> Tensor:
        norms = _torch.foreach_norm(self._weights(), 2, dtype=torch.float32)
        return torch.stack([norm.to(norms[0].device) for norm in norms])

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

    def drop_used_gradients(self) -> None:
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


def _pair_for(weight: Tensor, originals: dict[int, Tensor]) -> Pair:
    if id(weight) not in originals and (shared := _pairs.get(id(weight))) is not None:
        return shared
    values = originals.pop(id(weight), weight.detach())
    pair = _pairs[id(weight)] = Pair(weight, nn.Parameter(values.to(torch.float32, copy=True)))
    return pair


@torch.no_grad()
def add_to_masters(pairs: Iterable[Pair]) -> None:
    """Add each weight's gradient to its master's, in float32."""
    for pair in pairs:
        new, total = pair.weight.grad, pair.master.grad
        if new is None:
            continue
        if total is None:
            pair.master.grad = new.float()
        elif total.is_sparse and not new.is_sparse:
            pair.master.grad = new.float().add_(total)
        else:
            total.add_(new.float() if new.is_sparse else new)


@torch.no_grad()
def move_to_weights(pairs: Iterable[Pair]) -> None:
    """Hand each master's gradient to its weight, where DDP will reduce it."""
    for pair in pairs:
        if pair.master.grad is not None:
            pair.weight.grad, pair.master.grad = pair.master.grad.to(pair.weight.dtype), None
