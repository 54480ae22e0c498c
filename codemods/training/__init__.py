"""A training loop: its models, optimizers, scalers, gradients and autocast regions."""
