"""Loss scaling: the scale, the backward pass, the optimizer's step and master weights."""
