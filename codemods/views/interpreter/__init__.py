"""Execute the user's code on abstract values. ``entry`` starts a run."""
