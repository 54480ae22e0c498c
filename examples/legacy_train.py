"""A script of the apex years: mixed precision, accumulation, clipping and a write to a split view.

It learns to tell two noisy waves apart, from pairs of one example of each.
"""

import argparse

import torch
from torch import nn

try:
    from apex import amp
except ImportError as error:
    raise ImportError("This script needs NVIDIA apex") from error


def pairs(count, rows=16, length=12):
    time = torch.linspace(0, 3, length)
    for _ in range(count):
        waves = torch.cat([time.sin().expand(rows, -1), time.cos().expand(rows, -1)])
        is_real = (torch.rand(rows) > 0.2).float()  # the other rows are padding
        yield (waves + torch.randn(2 * rows, length)).cuda(), is_real.cuda()


def train(args):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 2)).cuda()
    criterion = nn.CrossEntropyLoss(reduction="none")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
    if args.fp16:
        model, optimizer = amp.initialize(model, optimizer, opt_level="O1", verbosity=0)

    for index, (inputs, mask) in enumerate(pairs(args.steps * args.accumulate), start=1):
        labels = torch.arange(2, device=inputs.device).repeat_interleave(len(mask))
        losses = criterion(model(inputs), labels)
        sines, cosines = torch.split(losses, len(mask))
        sines *= mask
        cosines *= mask
        loss = (sines + cosines).mean() / args.accumulate

        if args.fp16:
            with amp.scale_loss(loss, optimizer) as scaled_loss:
                scaled_loss.backward()
        else:
            loss.backward()

        if index % args.accumulate == 0:
            nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            print(f"{loss.item() * args.accumulate:.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fp16", action="store_true")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--accumulate", type=int, default=2)
    train(parser.parse_args())
