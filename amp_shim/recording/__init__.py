"""Records a training run for ``amp-migrate verify``, from inside each of its processes.

Nothing else in amp_shim imports this package. It loads only where ``verify`` has put ``boot/`` on
``PYTHONPATH``. ``codemods/verify/records.py`` describes the records, and ``runs.py`` the settings.
"""
