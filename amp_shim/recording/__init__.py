"""Records a training run for ``amp-migrate verify``, from inside each of its processes.

Nothing else in amp_shim imports this package. It loads only where ``verify`` has put ``boot/`` on
``PYTHONPATH``. docs/verify.md gives the format of the records.
"""
