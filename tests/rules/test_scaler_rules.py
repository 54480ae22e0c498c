"""AMP001 to AMP006: each mistake is found, and the right code that resembles it is not."""

import textwrap

import pytest

from tests.rules.projects import assert_marked, findings

HEAD = """\
import torch
from torch.nn.utils import clip_grad_norm_

def train(model, optimizer, loader, args):
    scaler = torch.amp.GradScaler("cuda", enabled=args.on)
    for i, loss in enumerate(loader):
"""

#: Bodies of the loop in HEAD.
LOOPS = {
    "the textbook loop": """
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    """,
    "clip before the unscale": """
        scaler.scale(loss).backward()
        clip_grad_norm_(model.parameters(), 1)  # AMP001
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    """,
    "clip under the switch": """
        loss = scaler.scale(loss)
        loss.backward()
        if args.fp16 and args.clip > 0:
            torch.nn.utils.clip_grad_value_(model.parameters(), 1)  # AMP001
        scaler.step(optimizer)
        scaler.update()
    """,
    "second optimizer is not unscaled": """
        scaler.scale(loss).backward()
        scaler.unscale_(opt_d)
        clip_grad_norm_(d.parameters(), 1)
        scaler.step(opt_d)
        scaler.scale(other).backward()
        clip_grad_norm_(g.parameters(), 1)  # AMP001
        scaler.step(opt_g)
        scaler.update()
    """,
    "threshold times the scale": """
        scaler.scale(loss).backward()
        clip_grad_norm_(model.parameters(), args.clip * scaler.get_scale())
        if i % 2:
            scaler.step(optimizer)
            scaler.update()
    """,
    "scale read only to detect a skipped step": """
        scaler.scale(loss).backward()
        clip_grad_norm_(model.parameters(), 1)  # AMP001
        before = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        skipped = scaler.get_scale() < before
    """,
    "unscaled by hand": """
        scaler.scale(loss).backward()
        scale = scaler.get_scale()
        for p in model.parameters():
            p.grad.div_(scale)
        clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    """,
    "logged norm": """
        scaler.scale(loss).backward()
        log(sum(p.grad.detach().norm() for p in model.parameters()))  # AMP001
        scaler.step(optimizer)
        scaler.update()
        log(model.head.weight.grad.norm())
    """,
    "reads that work at any scale": """
        scaler.scale(loss).backward()
        size = delta.grad.norm()
        for p in model.parameters():
            if p.grad is not None and p.grad.isfinite().all():
                torch.distributed.all_reduce(p.grad.data)
                p.grad.div_(8)
                p.data += p.grad / torch.norm(p.grad)
        scaler.step(optimizer)
        scaler.update()
    """,
    "a framework's clip": """
        scaler.scale(loss).backward()
        accelerator.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    """,
    "two modes under tests that differ": """
        if args.a:
            scaler.scale(loss).backward()
        else:
            loss.backward()
        if args.b:
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
        else:
            clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
    """,
    "early way out for the plain mode": """
        if scaler is None:
            loss.backward()
            clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            continue
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    """,
    "plain step": """
        scaler.scale(loss).backward()
        optimizer.step()  # AMP002
    """,
    "stepped twice": """
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        optimizer.step()  # AMP002
        scaler.update()
    """,
    "one of two optimizers": """
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        head_optimizer.step()  # AMP002
        ema_optimizer.step()
        scaler.update()
    """,
    "an optimizer with its own plain loss": """
        probe_loss.backward()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        probe_optimizer.step()
        scaler.update()
    """,
    "an optimizer whose gradients are set by hand": """
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        centre.grad = centre - mean
        centre_opt.step()
    """,
    "plain step after unscale": """
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if finite(model):
            optimizer.step()
        scaler.update()
    """,
    "plain second loss": """
        scaler.scale(loss).backward()
        penalty.backward()  # AMP003
        scaler.step(optimizer)
        scaler.update()
    """,
    "plain micro-batches": """
        if i % 4:
            with model.no_sync():
                loss.backward()  # AMP003
        else:
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    """,
    "attack whose gradients are dropped": """
        attack.backward()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    """,
    "no update": """
        scaler.scale(loss).backward()
        scaler.step(optimizer)  # AMP004
    """,
    "update after the inner loop": """
        for part in loss:
            scaler.scale(part).backward()
            scaler.step(optimizer)  # AMP004
        scaler.update()
    """,
    "one update for a list of optimizers": """
        for part, opt in zip(loss, optimizers):
            scaler.scale(part).backward()
            scaler.step(opt)
        scaler.update()
    """,
    "a library gets the scaler": """
        scaler.scale(loss).backward()
        hooks.run(scaler)
        clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
    """,
    "step in the block": """
        with torch.autocast("cuda"):
            scaler.scale(loss).backward()
            scaler.step(optimizer)  # AMP006
            scheduler.step()
            env.step(action)
        scaler.update()
    """,
    "step where autocast is off or keeps nothing": """
        with torch.autocast("cuda"):
            with torch.autocast("cuda", enabled=False):
                optimizer.step()
        with torch.autocast("cuda", cache_enabled=False):
            optimizer.step()
    """,
}

PROJECTS = {
    "clip held in an attribute, backward in a method": """
        import torch

        class Manager:
            def __init__(self, config):
                self.scaler = torch.amp.GradScaler("cuda")
                self.clip_grad_fun = build(config)

            def fit(self):
                for batch in self.batches:
                    self._learn(batch)
                    if self.clip_grad_fun is not None:
                        self.clip_grad_fun(parameters=self.model.parameters())  # AMP001
                    self.scaler.step(self.optimizer)
                    self.scaler.update()

            def _learn(self, batch):
                self.scaler.scale(self.model(batch)).backward()
    """,
    "helpers in another file": {
        "train.py": """
            from tools import finish_step, grad_size

            def train(loss, model, opt, s):
                s.scale(loss).backward()
                print(grad_size(model))  # AMP001
                finish_step(s, opt)
                print(grad_size(model))
        """,
        "tools.py": """
            def grad_size(net):
                return sum(p.grad.norm() for p in net.parameters())

            def finish_step(scaler, optimizer):
                scaler.step(optimizer)
                scaler.update()
        """,
    },
    "unscale in the base class": {
        "train.py": """
            import torch
            from base import Base

            class Job(Base):
                def run(self, loss):
                    self.backward(loss)
                    torch.nn.utils.clip_grad_norm_(self.weights, 1)
                    self.scaler.step(self.optimizer)
        """,
        "base.py": """
            class Base:
                def backward(self, loss):
                    self.scaler.scale(loss).backward()
                    self.scaler.unscale_(self.optimizer)

                def after_batch(self):
                    self.scaler.update()
        """,
    },
    "a scaler of the project's own": """
        from mine import DynamicLossScaler

        def train(loss, optimizer):
            scaler = DynamicLossScaler()
            scaler.scale(loss).backward()
            optimizer.step()
    """,
    "recursion": """
        def train(loss, optimizer):
            scaler.scale(loss).backward()
            optimizer.step()  # AMP002
            train(loss, optimizer)
    """,
    "scaler for every epoch": """
        from torch.amp import GradScaler as Scaler

        for epoch in range(9):
            scaler = Scaler()  # AMP005
    """,
    "scaler in a function that another file calls every epoch": {
        "loops.py": """
            import torch

            def one_pass(model, optimizer):
                scaler = torch.amp.GradScaler()  # AMP005

            def whole_run(model, optimizer):
                scaler = torch.amp.GradScaler()
        """,
        "main.py": """
            import loops

            loops.whole_run(model, optimizer)
            for epoch in range(9):
                loops.one_pass(model, optimizer)
                other.whole_run()
        """,
    },
    "scalers that live long enough": """
        import torch

        for train_loader in folds:
            optimizer = make()
            a = torch.amp.GradScaler()

        def run(self):
            for epoch in range(9):
                if self.b is None:
                    self.b = torch.amp.GradScaler()
                c = torch.amp.GradScaler()
                c.load_state_dict(saved)
    """,
}


def in_loop(body):
    return HEAD + textwrap.indent(textwrap.dedent(body).lstrip("\n"), " " * 8)


@pytest.mark.parametrize("name", LOOPS)
def test_loop(tmp_path, name):
    assert_marked(tmp_path, in_loop(LOOPS[name]), "AMP")


@pytest.mark.parametrize("name", PROJECTS)
def test_project(tmp_path, name):
    assert_marked(tmp_path, PROJECTS[name], "AMP")


def test_the_message_names_the_call_to_add(tmp_path):
    files = PROJECTS["clip held in an attribute, backward in a method"]
    [finding] = findings(tmp_path, files, "AMP")
    assert "self.scaler.unscale_(self.optimizer)" in finding.message
    assert finding.fix is None
