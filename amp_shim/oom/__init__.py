"""A note that explains an out-of-memory error once the program has died of it.

A healthy run only counts optimizer steps. Everything else is worked out afterwards, from the
traceback and the objects that are still alive.
"""

import contextlib
import mmap
import weakref
from collections.abc import Iterable

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from amp_shim import _process
from amp_shim.oom import _failure, _fatal

__all__ = ["unwatch", "watch"]

# Address space, never touched, that is handed back so that the note has room to be worked out.
_RESERVE_BYTES = 16 * 2**20

_watched: weakref.WeakSet[object] = weakref.WeakSet()
_updates: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


def watch(models: Iterable[torch.nn.Module] = (), optimizers: Iterable[object] = ()) -> None:
    """Explain a fatal allocation failure in this process. Calling it again is harmless.

    Models and optimizers are found without help, unless ``gc.freeze()`` hides them. The ones
    given here are found even then. They are held weakly.
    """
    for each in (*models, *optimizers):
        with contextlib.suppress(TypeError):  # A wrapper may be unhashable or have __slots__.
            _watched.add(each)
    _process.apply("oom", _install)


def unwatch() -> None:
    """Undo ``watch``."""
    _process.undo("oom")


def _install(change: _process.Change) -> None:
    change.callback(_watched.clear)
    change.callback(_updates.clear)
    change.callback(register_optimizer_step_post_hook(_count_update).remove)
    reserve = change.enter_context(contextlib.ExitStack())
    with contextlib.suppress(OSError):
        reserve.enter_context(mmap.mmap(-1, _RESERVE_BYTES, access=mmap.ACCESS_COPY))
    change.callback(_fatal.register(lambda error: _explain(error, reserve)))


def _count_update(optimizer: Optimizer, *_: object) -> None:
    # In a compiled step, a count that changes would force a recompilation each time.
    if not torch.compiler.is_compiling():
        _updates[optimizer] = _updates.get(optimizer, 0) + 1


def _explain(error: BaseException, reserve: contextlib.ExitStack) -> str | None:
    reserve.close()
    failure = _failure.recognise(error)
    if failure is None:
        return None
    step = 1 + max(_updates.values(), default=0)
    try:
        # Only now, since they load parts of torch that add half again to the time of its import.
        from amp_shim.oom import _diagnosis, _note

        return _note.write(step, _diagnosis.diagnose(failure, list(_watched), _RESERVE_BYTES))
    except Exception as problem:  # The program's own error must stay the last traceback.
        return (
            f"{failure.headline(step)}\nMemory could not be measured ({problem!r}), "
            "so no batch factor can be estimated.\nTry amp-shim --save-memory, or a smaller batch."
        )
