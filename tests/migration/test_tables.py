"""The codemod cannot import the shim, so each has its own list of how apex cast an operation."""

from amp_shim._autocast.table import OPS, Cast
from codemods.torch_api import precision


def casts(names):
    return {name: OPS[name] for name in names if name in OPS}


def test_the_two_lists_agree():
    assert set(casts(precision.LOWERED).values()) == {Cast.HALF}
    widened = precision.LOSSES | precision.FLOAT_ON_CUDA | precision.FLOAT_UNDER_APEX
    assert set(casts(widened).values()) == {Cast.FLOAT}
    assert set(casts(precision.PRODUCTS_IN_PLACE).values()) == {Cast.TARGET}
    kept = precision.LOWERED_BY_AUTOCAST | precision.PROMOTED
    assert set(casts(kept).values()) <= {Cast.WIDEST, Cast.ATTENTION}


def test_every_product_that_the_shim_lowers_is_known():
    lowered = {name for name, cast in OPS.items() if cast is Cast.HALF and "cell" not in name}
    assert lowered <= precision.LOWERED
