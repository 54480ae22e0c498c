"""The operations of a training step and their order, for the AMP rules."""
