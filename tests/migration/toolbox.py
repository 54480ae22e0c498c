"""Stands for installed libraries that work on gradients, and for a card that runs out of memory."""

import torch


class Preconditioner:
    """Like a K-FAC package: ``step()`` rewrites the gradients and bounds their size."""

    def __init__(self, model, bound=0.2):
        self.params, self.bound = list(model.parameters()), bound

    def step(self):
        norm = torch.cat([p.grad.flatten() for p in self.params]).norm().item()
        for p in self.params:
            p.grad.mul_(min(1.0, self.bound / norm))

    def clamp(self, limit):
        for p in self.params:
            p.grad.clamp_(-limit, limit)


class Events:
    """Like the engine of a training library: it calls whatever was registered with it."""

    def __init__(self):
        self.handlers = []

    def on(self, handler):
        self.handlers.append(handler)

    def fire(self):
        for handler in self.handlers:
            handler()
        self.on_fire()

    def on_fire(self):
        """For subclasses."""


def apply(function, *arguments):
    return function(*arguments)


def run_out_of_memory(module, at_call):
    """Make one call of a module fail as a full GPU does."""
    count = [0]

    def hook(*args):
        count[0] += 1
        if count[0] == at_call:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

    module.register_forward_pre_hook(hook)


class TightSGD(torch.optim.SGD):
    """Its first ``step`` fails, as Adam's does when there is no room for its state."""

    has_failed = False

    def step(self, closure=None):
        if not self.has_failed:
            self.has_failed = True
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return super().step(closure)
