"""``amp.init()`` and its handle: the API that came before ``initialize``."""

import contextlib
from collections.abc import Iterable
from typing import NoReturn

import torch
from torch import Tensor

from amp_shim import _autocast
from amp_shim._autocast import casts
from amp_shim._state import _amp_state

_REMOVED = (
    "The old Amp API is no longer supported. Replace amp.init() with "
    "`model, optimizer = amp.initialize(model, optimizer)`, and scale the loss with "
    "`amp.scale_loss(loss, optimizer)`."
)


class Handle:
    """What ``amp.init()`` returns, and ``_amp_state.handle`` at O1."""

    has_cache = False

    def __init__(self, enabled: bool, verbose: bool = False) -> None:
        self._enabled = enabled
        self.verbose = verbose

    def is_active(self) -> bool:
        return self._enabled and bool(casts.active())

    def scale_loss(
        self, loss: Tensor, optimizer: object
    ) -> contextlib.AbstractContextManager[Tensor]:
        if self._enabled:
            raise RuntimeError(_REMOVED)
        return contextlib.nullcontext(loss)

    def wrap_optimizer(self, optimizer: object, num_loss: int = 1) -> NoReturn:
        raise RuntimeError(_REMOVED)

    def _disable_casts(self) -> contextlib.AbstractContextManager[None]:
        return casts.disable_casts()

    def _clear_cache(self) -> None:
        torch.clear_autocast_cache()

    def _deactivate(self) -> None:
        if self._enabled:
            _autocast.deactivate()


def activate(
    device_types: Iterable[str], dtype: torch.dtype, verbose: bool, params: Iterable[Tensor] = ()
) -> Handle:
    """Turn the O1 casts on."""
    _autocast.activate(device_types, dtype, params)
    handle = _amp_state.handle = Handle(enabled=True, verbose=verbose)
    return handle


def default_device_type() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> Handle:
    """Turn the O1 casts on, without loss scaling: on CUDA if there is a GPU, else on the CPU.

    As in apex's last releases, the handle's ``scale_loss`` raises, so ``loss_scale`` is never
    used. Nor are ``enable_caching`` and ``allow_banned``: no cast goes stale and no op is banned.
    """
    if not enabled:
        return Handle(enabled=False)
    return activate([default_device_type()], torch.float16, verbose)
