"""Prints `amp_shim/cpu/lists.py`, from the header that the installed torch was compiled with."""

import re
import textwrap
from pathlib import Path

import torch

HEADER = Path(torch.__file__).with_name("include") / "ATen" / "autocast_mode.h"
START = '''"""The ops that CUDA's autocast casts, in the lists of ``ATen/autocast_mode.h``.

Written by ``python -m tests.cpu.derive_lists``.
"""'''


def derive():
    macros = re.findall(r"#define AT_FORALL_(\w+)\(_\)((?:.*\\\n)+.*)", HEADER.read_text())
    return {
        name: sorted(set(re.findall(r"\b_\((?:ADD_NS\()?(\w+)", body)))
        for name, body in macros
        if "DEPRECATED" not in name
    }


if __name__ == "__main__":
    print(START)
    for name, ops in derive().items():
        print(f'\n{name} = """\n{textwrap.fill(" ".join(ops), 100)}\n""".split()')
