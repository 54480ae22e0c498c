"""Native code is O1, or O0 with mixed precision off. It refuses O2 and O3 aloud."""

import pytest

from tests.migration import training

SCRIPT = """\
import argparse
import sys

import torch
import toy
from apex import amp

{before}
def fit({parameters}):
    net = toy.mlp()
    opt = torch.optim.SGD(net.parameters(), lr=0.3)
    net, opt = amp.initialize(net, opt, opt_level={level})
    for x, y in toy.batches(3):
        opt.zero_grad()
        loss = torch.nn.functional.mse_loss(net(x), y)
        with amp.scale_loss(loss, opt) as scaled:
            scaled.backward()
        opt.step()
    toy.report(net)

fit({arguments})
"""
PARSER = """\
parser = argparse.ArgumentParser()
parser.add_argument("--level", default=DEFAULT{})
args = parser.parse_args()
"""
#: Ways to a default that `--level X` replaces.
DEFAULTS = {
    "option": {"before": PARSER.format(""), "level": "args.level"},
    "option with choices": {
        "before": PARSER.format(', choices=["O0", "O1", "O2"]'),
        "level": "args.level",
    },
    "option that is copied": {
        "before": PARSER.format("") + "config = {'amp': args.level}\n",
        "level": "config['amp']",
    },
    "parameter": {"parameters": "level=DEFAULT", "level": "level", "arguments": "*sys.argv[2:]"},
    "class attribute": {
        "before": "class Config:\n    level = DEFAULT\n"
        "for value in sys.argv[2:]:\n    setattr(Config, sys.argv[1][2:], value)\n",
        "level": "Config.level",
    },
    "get": {
        "before": "config = dict(zip(sys.argv[1::2], sys.argv[2::2]))\n",
        "level": "config.get('--level', DEFAULT)",
    },
}


def script(default="O1", before="", parameters="", level="DEFAULT", arguments=""):
    code = SCRIPT.format(before=before, parameters=parameters, level=level, arguments=arguments)
    return {"train.py": code.replace("DEFAULT", f'"{default}"')}


def dtypes(root, files, *argv):
    return set(training.run(root, files, argv)["dtypes"].values())


@pytest.mark.parametrize("way", DEFAULTS)
@pytest.mark.parametrize(("default", "opt_level"), [("O1", None), ("O2", "O1")])
def test_a_default_trains_at_o1_and_the_other_levels_keep_their_meaning(
    tmp_path, way, default, opt_level
):
    files = training.migrate(tmp_path, script(default, **DEFAULTS[way]), opt_level=opt_level).files
    assert training.form(files) == "plain"
    assert dtypes(tmp_path, files) == {"torch.float16"}
    assert dtypes(tmp_path, files, "--level", "O0") == {"torch.float32"}
    with pytest.raises((AssertionError, SystemExit), match=r"runs at O1|^2$"):
        training.run(tmp_path, files, ["--level", "O2"])


@pytest.mark.parametrize(
    "files",
    [
        script("O2"),
        script("O3"),
        script(level="sys.argv[1]"),
        *(script("O2", **way) for way in DEFAULTS.values()),
    ],
)
def test_any_other_level_goes_to_the_shim_until_the_user_chooses(tmp_path, files):
    shimmed = training.migrate(tmp_path, files)
    assert training.form(shimmed.files) == "shim"
    assert "--opt-level O1" in training.messages(shimmed, "APEX002")
    assert training.form(training.migrate(tmp_path, shimmed.files, opt_level="O1").files) == "plain"


@pytest.mark.parametrize(
    ("name", "text", "is_passed"),
    [
        ("run.sh", "python train.py \\\r\n  --level O2\r\n", True),
        ("jobs/big.slurm", "LEVEL=O3\npython train.py --level $LEVEL\n", True),
        ("configs/base.yaml", "level: 'O2'\n", True),
        ("configs/base.json", '{"level": "O2"}', True),
        ("run.sh", "python train.py --level O1  # or O2\n", False),
        ("Makefile", "sample:\n\tcc -O2 sample.c\n", False),
        ("gases.json", '{"samples": ["O2", "O3"]}', False),
    ],
)
def test_a_level_that_a_script_or_a_config_file_passes(tmp_path, name, text, is_passed):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(text.encode())
    files = script(**DEFAULTS["option"])
    fixed = training.migrate(tmp_path, files)
    assert training.form(fixed.files) == ("shim" if is_passed else "plain")
    assert (name in training.messages(fixed, "APEX002")) == is_passed
    chosen = training.migrate(tmp_path, files, opt_level="O1")
    assert (name in training.messages(chosen, "APEX003")) == is_passed


def test_other_text_that_reads_like_a_level_is_left_alone(tmp_path):
    files = script("O2", **DEFAULTS["option"])
    files["train.py"] += 'gas = "O2"\n'
    assert 'gas = "O2"' in training.migrate(tmp_path, files, opt_level="O1").files["train.py"]


@pytest.mark.parametrize("opt_level", [None, "O1"])
def test_halving_one_model_leaves_a_second_in_float32(tmp_path, opt_level):
    code = """\
import toy
from apex import amp

net, guide = amp.initialize(toy.mlp(), opt_level="O3"), toy.mlp(2, 2)
out = net(toy.batches(1)[0][0])
toy.report(net, guide, dtypes=[str(out.dtype), str(guide(out).dtype)])
"""
    fixed = training.migrate(tmp_path, {"train.py": code}, opt_level=opt_level).files
    report = training.run(tmp_path, fixed)
    assert training.form(fixed) == "plain"
    assert report["logged"]["dtypes"] == ["torch.float32"] * 2
    assert (report["dtypes"]["0.0"], report["dtypes"]["1.0"]) == ("torch.float16", "torch.float32")
