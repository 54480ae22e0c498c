"""``verify`` puts this folder on ``PYTHONPATH``, so it must hold ``sitecustomize`` alone."""
