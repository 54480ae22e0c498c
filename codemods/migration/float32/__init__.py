"""Read a float32 training loop for ``--add-amp``, and refuse those that it would change."""
