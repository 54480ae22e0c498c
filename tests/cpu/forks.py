import functools
import traceback
from multiprocessing import get_context

import pytest
import torch

import amp_shim.cpu


def _child(function, arguments, pipe):
    try:
        torch.set_num_threads(1)  # The parent's pool of threads does not survive a fork.
        amp_shim.cpu.install()
        pipe.send((function(*arguments), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def on_cpu(function, *arguments):
    """What a function returns under `--cpu`, which cannot be undone and so gets a fork."""
    context = get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(function, arguments, sender))
    process.start()
    sender.close()
    result, failure = receiver.recv()
    process.join()
    if failure:
        pytest.fail(failure, pytrace=False)
    return result


def under_cpu(test):
    """Makes a test run under `--cpu`."""

    @functools.wraps(test)
    def forked(**fixtures):
        on_cpu(lambda: test(**fixtures))

    return forked
