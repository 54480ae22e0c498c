"""The functions of ``apex.amp``. ``amp_shim.amp`` gives them their public names."""
