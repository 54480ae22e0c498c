"""Train salesforce/decaNLP under `--cpu`, as it is and after `amp-migrate --add-amp`.

    python benchmarks/decanlp.py CHECKOUT [--steps N] [--model NAME]

The project's own `run` builds its model at the default size, trains it, and validates it
once. Only its data are made up: random text, whose answer is a span of the context. The
libraries that it needs for data and scores are replaced by empty stand-ins. CHECKOUT is only read.

    activations  The bytes that one forward pass saves for the backward pass, on a last batch of the
                 project's default size, 9,000 tokens. Each storage counts once. Autocast's half
                 copies of the weights count, and the weights do not.
    updates      The steps that the optimizer really took. A scaler skips one on overflow.

Exit 1 if a loss is not finite, or no layer ran in the type asked for.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import math
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import amp_shim

WORDS = 5000
#: Of a training batch, which is small because it runs on the CPU.
ROWS = 2
LENGTHS = {"context": 80, "question": 12, "answer": 10}
FULL_ROWS = 9000 // LENGTHS["context"]
SPECIAL = ["<unk>", "<pad>", "<init>", "<eos>"]
STAND_INS = (
    "allennlp allennlp.modules allennlp.modules.elmo cove dateutil metrics tensorboardX text"
)


@dataclass
class Record:
    losses: list[float] = field(default_factory=list)
    activations: int = 0
    updates: int = 0
    linear_dtypes: set[str] = field(default_factory=set)


class Finished(Exception):
    """The last batch only runs forward."""


class Vocabulary(list[str]):
    def __init__(self) -> None:
        super().__init__([*SPECIAL, *(f"word{n}" for n in range(len(SPECIAL), WORDS))])
        self.stoi = {word: index for index, word in enumerate(self)}
        self.vectors = torch.randn(WORDS, 400)


class Batches(list[SimpleNamespace]):
    """With what validation reads of torchtext's iterators."""

    extra = 0
    dataset = SimpleNamespace(examples=[None])


def make_field() -> SimpleNamespace:
    vocab = Vocabulary()
    return SimpleNamespace(
        vocab=vocab,
        pad_token="<pad>",
        decoder_itos=vocab,
        decoder_stoi=vocab.stoi,
        reverse=lambda rows: [" ".join(vocab[word] for word in row) for row in rows.tolist()],
    )


def make_batch(rows: int) -> SimpleNamespace:
    """Rows get shorter down the batch, so that the masks have padding to hide."""
    text = {name: torch.randint(len(SPECIAL), WORDS, (rows, n)) for name, n in LENGTHS.items()}
    text["answer"] = text["context"][:, : LENGTHS["answer"]].clone()
    batch = SimpleNamespace(oov_to_limited_idx={}, limited_idx_to_full_idx=range(WORDS))
    for name, words in text.items():
        lengths = [LENGTHS[name] - row * LENGTHS[name] // (2 * rows) for row in range(rows)]
        for row, length in zip(words, lengths, strict=True):
            row[length:] = SPECIAL.index("<pad>")
        suffixes = {"": words, "_limited": words, "_lengths": lengths, "_elmo": None}
        vars(batch).update({name + suffix: value for suffix, value in suffixes.items()})
    return batch


def watch(model: torch.nn.Module, record: Record, saved: dict[int, int]) -> None:
    def after_model(module: torch.nn.Module, inputs: Any, outputs: Any) -> None:
        if len(inputs[0].context) == FULL_ROWS:
            weights = {param.untyped_storage().data_ptr() for param in module.parameters()}
            record.activations = sum(size for at, size in saved.items() if at not in weights)
            raise Finished
        if module.training:
            record.losses.append(outputs[0].item())

    def after_linear(module: torch.nn.Module, inputs: Any, output: torch.Tensor) -> None:
        if module.training:
            record.linear_dtypes.add(str(output.dtype).removeprefix("torch."))

    model.register_forward_pre_hook(lambda *_: saved.clear())
    model.register_forward_hook(after_model)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(after_linear)


def train(project: Path, model: str, steps: int) -> Record:
    """Runs in a process of its own."""
    amp_shim.install(cpu=True)
    record, saved = Record(), dict[int, int]()
    sys.path.insert(0, str(project))
    sys.modules.update({name: mock.MagicMock() for name in [*STAND_INS.split(), "ujson"]})
    sys.modules["dateutil"].tz.tzoffset.return_value = None
    sys.modules["metrics"].compute_metrics = lambda _, answers, **options: ({}, answers)
    sys.argv = ["train.py", "--root", str(project), "--model", model, "--val_every", str(steps)]
    sys.argv += "--train_tasks squad --devices -1 --no_commit --no_tensorboard".split()
    sys.argv += "--warmup 100 --max_output_length 5".split()
    script: Any = importlib.import_module("train")
    init_model = script.init_model

    def watched_model(*arguments: Any) -> Any:
        watch(made := init_model(*arguments), record, saved)
        return made

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def count_update(*_: Any) -> None:
        record.updates += 1

    script.init_model = watched_model
    script.to_iter = lambda args, world_size, size, data, *_, **options: data
    register_optimizer_step_post_hook(count_update)
    torch.manual_seed(0)
    batches = Batches(map(make_batch, [*[ROWS] * steps, FULL_ROWS]))
    with (
        torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor),
        contextlib.suppress(Finished),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        data = make_field(), [batches], [Batches(batches[:1])], None
        script.run(script.arguments.parse(), data)
    return record


def measure(checkout: Path, dtype: str, model: str, steps: int) -> Record:
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch, "decaNLP")
        shutil.copytree(checkout, project, ignore=shutil.ignore_patterns(".git"))
        if dtype != "float32":
            subprocess.run(
                ["amp-migrate", "--add-amp", project], stdout=subprocess.PIPE, check=False
            )
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            return process.submit(train, project, model, steps).result()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path, metavar="CHECKOUT")
    parser.add_argument("--steps", type=int, default=8, metavar="N")
    parser.add_argument("--model", default="MultitaskQuestionAnsweringNetwork", metavar="NAME")
    options = parser.parse_args()

    print("          first loss  last loss  largest gap  updates  activations")
    records: dict[str, Record] = {}
    is_sound = True
    for dtype in ("float32", "float16"):
        record = records[dtype] = measure(options.checkout, dtype, options.model, options.steps)
        plain = records["float32"]
        gaps = [abs(a / b - 1) for a, b in zip(record.losses, plain.losses, strict=True)]
        gap = math.nan if any(map(math.isnan, gaps)) else max(gaps)
        is_sound &= math.isfinite(gap) and dtype in record.linear_dtypes
        print(
            f"{dtype:9} {record.losses[0]:10.4f} {record.losses[-1]:10.4f} {gap:12.2%} "
            f"{record.updates:8} {record.activations / 2**20:8.1f} MiB "
            f"({record.activations / plain.activations:.2f})",
            flush=True,
        )
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
