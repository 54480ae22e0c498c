"""Plan how a whole program leaves apex: natively if that is shown to be safe, or on the shim."""
