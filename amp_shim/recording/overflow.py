"""Forces one overflow for each optimizer, in the step after its first update."""

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_shim._policy import LOW_PRECISION
from amp_shim.recording.operations import Scale


@dataclasses.dataclass(eq=False)
class _Progress:
    #: The site of the latest backward pass that reached the optimizer.
    reached_from: int | None = None
    #: That site at its latest update. A GAN's other pass reaches it too, but is cleared away.
    fed_from: int | None = None
    was_forced: bool = False
    awaits_step: bool = False
    must_drop: bool = False


class Overflows:
    """A pass with no dynamic scale could not survive one, so its step is left out instead.

    That keeps a run in float32 in step with one in float16.
    """

    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, _Progress] = (
            weakref.WeakKeyDictionary()
        )
        # For each site, the scale at which it overflowed and the optimizers that this hit.
        self._forced: dict[int, tuple[float | None, list[_Progress]]] = {}
        #: The ids of half-precision weights that are trained through a master copy.
        self.with_masters: set[int] = set()

    def add(self, optimizer: Optimizer) -> None:
        self._optimizers.setdefault(optimizer, _Progress())

    def parameters(self) -> Iterator[Tensor]:
        return (param for optimizer in self._optimizers for param in parameters_of(optimizer))

    @contextlib.contextmanager
    def backward(
        self, site: int, scale: Scale | None, weights: Iterable[Tensor]
    ) -> Iterator[dict[str, Any]]:
        """Watch a pass, and spoil it if one is due. Yields the fields that tell of this."""
        everyone = list(self._optimizers.values())
        fed = [progress for progress in everyone if progress.fed_from == site]
        is_forced = self._is_on and not all(progress.was_forced for progress in fed)
        is_dynamic = bool(scale and scale.is_dynamic)
        unspoiled = set()
        if is_forced:
            self._forced[site] = (scale.value if scale else None), fed
            for progress in fed:
                progress.was_forced = progress.awaits_step = True
                progress.must_drop = not is_dynamic
            if is_dynamic:
                unspoiled = {progress for progress in everyone if progress.fed_from in (site, None)}

        def reach(owners: list[_Progress], gradient: Tensor | None) -> Tensor | None:
            for progress in owners:
                progress.reached_from = site
            # One parameter is enough, and the first to be reached is the furthest from the input,
            # whose gradient adversarial training would carry into its next forward pass.
            if gradient is None or unspoiled.isdisjoint(owners):
                return None
            unspoiled.difference_update(owners)
            return (
                gradient * math.inf if gradient.is_sparse else torch.full_like(gradient, math.inf)
            )

        handles = [
            param.register_hook(functools.partial(reach, owners))
            for param, owners in self._owners(weights)
            if param.requires_grad and not torch.nn.parameter.is_lazy(param)
        ]
        overflowed_at, hit = self._forced.get(site, (None, []))
        is_over = bool(hit) and not any(progress.awaits_step for progress in hit)
        try:
            yield {
                "forced": is_forced,
                "follows_overflow": is_over,
                "overflowed_at": overflowed_at if is_over else None,
            }
        finally:
            for handle in handles:
                handle.remove()

    def _owners(self, weights: Iterable[Tensor]) -> Iterable[tuple[Tensor, list[_Progress]]]:
        """A master copy is in no model and no graph, and is known here by its shape."""
        in_models = {id(weight): weight for weight in weights}
        owners: dict[int, tuple[Tensor, list[_Progress]]] = {}
        masters: dict[torch.Size, list[_Progress]] = {}
        for optimizer, progress in self._optimizers.items():
            for param in parameters_of(optimizer):
                owners.setdefault(id(param), (param, []))[1].append(progress)
                if id(param) not in in_models:
                    masters.setdefault(param.shape, []).append(progress)
        for key, weight in in_models.items():
            is_copy = key not in owners and weight.dtype in LOW_PRECISION and weight.requires_grad
            if is_copy and masters.get(weight.shape):
                owners[key] = weight, [masters[weight.shape].pop(0)]
                self.with_masters.add(key)
        return owners.values()

    def must_drop(self, optimizer: Optimizer) -> bool:
        return self._optimizers.setdefault(optimizer, _Progress()).must_drop

    def stepped(self, stepper: object, can_skip: bool) -> None:
        """``stepper`` is an optimizer or a wrapper of one. ``can_skip`` comes with an update."""
        groups = getattr(stepper, "param_groups", None)
        for optimizer, progress in self._optimizers.items():
            if optimizer.param_groups is groups:
                progress.awaits_step = progress.must_drop = False
                if can_skip:
                    progress.fed_from = progress.reached_from


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]
