"""The private names of torch that ``--save-memory`` relies on still mean what they did."""

import torch
from torch import nn

from amp_shim.memory import _private


def test_every_call_goes_through_one_method(monkeypatch):
    monkeypatch.setattr(nn.Module, _private.CALL, lambda module, *args, **kwargs: (args, kwargs))
    assert nn.Identity()(1, a=2) == ((1,), {"a": 2})


def test_hooks():
    layer = nn.Linear(1, 1)
    layer.register_forward_pre_hook(min)
    layer.register_forward_hook(max)
    layer.register_full_backward_hook(sum)
    assert _private.forward_hooks(layer) == [min, max]
    used = {name: vars(layer)[name] for name in vars(layer).keys() - _private.IDLE_REGISTRIES}
    assert "function sum" not in repr(used)
    assert "function max" in repr(used)
    with nn.modules.module.register_module_forward_hook(any):
        assert [list(hooks.values()) for hooks in _private.global_forward_hooks()] == [[], [any]]


def test_replicas():
    layer = nn.Linear(1, 1)
    assert not _private.is_replica(layer)
    assert _private.is_replica(layer._replicate_for_data_parallel())


def test_versions():
    with torch.inference_mode():
        frozen = torch.ones(1)
    assert (_private.version(torch.ones(1).add_(1)), _private.version(frozen)) == (1, 0)


def test_the_compiler_passes_over_a_hidden_function():
    def probe(x):
        return x + 1, torch.compiler.is_compiling(), _private.compiler_is_on()

    _private.hide_from_compiler(probe)
    assert probe(torch.ones(1))[1:] == (False, False)
    assert torch.compile(probe, backend="eager")(torch.ones(1))[1:] == (False, True)
