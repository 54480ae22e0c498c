"""Stands for an installed library: fixed data, fixed weights and the final report."""

import json

import torch
from torch import nn


def wave(rows, columns, phase):
    steps = torch.arange(rows * columns, dtype=torch.float64).reshape(rows, columns)
    return torch.sin(0.37 * steps * steps + 1.3 * steps + phase)


def seed(model, phase=0):
    """Set weights that fp16 holds exactly, and note what each Linear gives in training."""

    def note(layer, inputs, output):
        if layer.training and torch.is_grad_enabled():
            layer.dtypes_seen.add(str(output.dtype))

    for index, layer in enumerate(m for m in model.modules() if isinstance(m, nn.Linear)):
        for offset, tensor in enumerate(layer.parameters()):
            values = wave(1, tensor.numel(), phase + 2 * index + offset).view_as(tensor)
            tensor.data.copy_(((24 - 16 * offset) * values).round() / 64 + 1 / 128)
        layer.dtypes_seen = set()
        layer.register_forward_hook(note)
    return model


def mlp(n_in=4, n_out=2, phase=0):
    return seed(nn.Sequential(nn.Linear(n_in, 3), nn.Tanh(), nn.Linear(3, n_out)), phase)


def batches(count, start=0, spikes=(), labels=False):
    """Batches of 8 rows, 4 features, and 2 targets or a class.

    A batch whose index is in ``spikes`` has one feature of 1e6. In fp32 that only saturates
    a tanh. In fp16 it is inf, the gradient is NaN, and the step has to be skipped.
    """
    result = []
    for index in range(start, start + count):
        x = wave(8, 4, 0.9 * index).float()
        y = 0.4 * torch.stack([x[:, 0] - x[:, 2], x[:, 1] * x[:, 3] + x[:, 2]], dim=1)
        if index in spikes:
            x[0, 0] = 1e6
        result.append((x, y.argmax(dim=1) if labels else y))
    return result


def fetch(name):
    """Return the path of a checkpoint of ``mlp()`` in the format of a run under apex."""
    amp_state = {"loss_scaler0": {"loss_scale": 512.0, "unskipped": 17}}
    torch.save({"model": mlp(phase=5).state_dict(), "epoch": 1, "amp": amp_state}, name)
    return name


def report(*models, **logged):
    weights, dtypes = {}, {}
    for index, model in enumerate(models):
        for name, tensor in model.state_dict().items():
            weights[f"{index}.{name}"] = tensor.float().flatten().tolist()
        for name, layer in model.named_modules():
            if hasattr(layer, "dtypes_seen"):
                dtypes[f"{index}.{name}"] = "+".join(sorted(layer.dtypes_seen))
    print(json.dumps({"dtypes": dtypes, "weights": weights, "logged": logged}))
