"""O2: one half-precision weight and its float32 master."""

import dataclasses
import threading
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from amp_shim import _torch
from amp_shim._graph import graph_nodes, leaves

# An attribute of a weight's gradient: its version when the last backward pass ended.
_SEEN = "_amp_shim_version"


@dataclasses.dataclass(eq=False)
class Pair:
    """A model's weight and its master. Optimizers that share the weight share the pair."""

    weight: Tensor
    master: Tensor
    # The ids of the `Masters` whose step has yet to use the master's gradient.
    awaited_by: set[int] = dataclasses.field(default_factory=set)
    # Whether the two may disagree, as they do after a load. The weight then has the last word.
    out_of_date: bool = True
    # What `load_state_dict` was given for the weight, if rounding lost some of it.
    loaded: Tensor | None = None
    # Whether every rank is known to have this master, and not only its rounded value.
    shared: bool = False
    in_use: bool = False
    # Whether another optimizer's pass may have added to the weight's gradient since it was noted.
    maybe_reached: bool = False

    def __post_init__(self) -> None:
        self._trainable = self.weight.requires_grad
        self._layout = _layout(self.master)

    def follow_flags(self) -> None:
        """Freezing or unfreezing either of the two does so to both."""
        if self.weight.requires_grad != self._trainable:
            self._trainable = self.master.requires_grad = self.weight.requires_grad
        elif self.master.requires_grad != self._trainable:
            self._trainable = self.weight.requires_grad = self.master.requires_grad

    def follow_layout(self) -> None:
        """Give the master the weight's device, shape and memory format."""
        if (layout := _layout(self.weight)) == self._layout:
            return
        self._layout, self.out_of_date = layout, True
        resized = self.master.shape != self.weight.shape
        grad, self.master.grad = self.master.grad, None
        _torch.set_data(self.master, self.laid_out(self.weight if resized else self.master))
        if grad is not None and not resized:
            self.master.grad = self.laid_out(grad)

    def laid_out(self, values: Tensor) -> Tensor:
        """A float32 copy, stored as the weight is. Fused optimizers walk raw memory."""
        if values.is_sparse:
            return values.to(self.weight.device)
        return torch.empty_like(self.weight, dtype=torch.float32).copy_(values.detach())

    def precise_values(self) -> Tensor:
        """The master, or the values just loaded if the weight still holds them."""
        loaded, weight = self.loaded, self.weight
        if loaded is not None and loaded.to(weight).equal(weight):
            return loaded
        return self.master.detach()

    @torch.no_grad()
    def take_weight(self, tolerance: Tensor | None = None) -> None:
        """Adopt the weight's values. An entry that rounds to the weight's keeps its precision.

        Nothing changes if no entry is further off than ``tolerance``.
        """
        weight, precise = self.weight, self.precise_values().to(self.weight.device)
        rounded = precise.to(weight.dtype)
        keep = rounded == weight
        if tolerance is not None and weight.numel():
            keep |= (rounded.float() - weight.float()).abs().max() <= tolerance.to(weight.device)
        self.master.copy_(precise.where(keep, weight))
        self.out_of_date, self.loaded = False, None

    def drop_gradient(self) -> None:
        self.master.grad = None
        self.awaited_by.clear()
        self.maybe_reached = False

    def note_gradient(self) -> None:
        """Record the version of the weight's gradient, so that a later write to it shows."""
        if (grad := self.weight.grad) is not None:
            setattr(grad, _SEEN, *_torch.versions([grad]))
        self.maybe_reached = False

    def gradient_was_changed(self) -> bool:
        """Whether the weight's gradient has been written to outside ``scale_loss``."""
        if self.maybe_reached or (grad := self.weight.grad) is None:
            return False
        return [getattr(grad, _SEEN, None)] != _torch.versions([grad])


# By id of the weight. A pair keeps its weight alive, so an id here is never reused.
_pairs: weakref.WeakValueDictionary[int, Pair] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def find(weight: Tensor | None) -> Pair | None:
    return _pairs.get(id(weight))


def updated(params: Iterable[Tensor]) -> list[Tensor]:
    """What a step will update for these entries of ``param_groups``, once masters are in use."""
    return [param if (pair := find(param)) is None else pair.master for param in params]


def make(weight: Tensor, values: Tensor) -> Pair:
    pair = Pair(weight, nn.Parameter(values.detach().to(torch.float32, copy=True)))
    with _lock:
        _pairs[id(weight)] = pair
    return pair


def note_other_gradients(loss: Tensor, own: Iterable[Pair]) -> None:
    """Note what a backward pass left on other optimizers' weights, as a GAN's passes do.

    Only the weights in the loss's graph are read. Another thread may be training the rest, and
    reading a ``.grad`` while it is replaced corrupts memory.
    """
    with _lock:
        others = set(_pairs.values()).difference(own)
    if not others:
        return
    nodes = graph_nodes([loss])
    # A custom function, such as a reentrant checkpoint, can run a backward pass of its own.
    if any(isinstance(node, _torch.FunctionNode) for node in nodes):
        for pair in others:
            pair.maybe_reached = True
    for weight in leaves(nodes):
        if (reached := find(weight)) in others:
            reached.note_gradient()


@torch.no_grad()
def add_to_masters(pairs: Iterable[Pair]) -> None:
    """Add each weight's gradient to its master's, in float32."""
    for pair in pairs:
        new, total = pair.weight.grad, pair.master.grad
        if new is None:
            continue
        if total is None:
            pair.master.grad = new.to(torch.float32, copy=True)
        elif total.is_sparse and not new.is_sparse:
            pair.master.grad = new.to(torch.float32, copy=True).add_(total)
        else:
            total.add_(new.float() if new.is_sparse else new)


@torch.no_grad()
def move_to_weights(pairs: Iterable[Pair]) -> None:
    """Hand each master's gradient to its weight, where DDP will reduce it."""
    for pair in pairs:
        if pair.master.grad is not None:
            pair.weight.grad, pair.master.grad = pair.master.grad.to(pair.weight.dtype), None


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.shape, tensor.stride()
