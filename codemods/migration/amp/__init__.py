"""The calls of apex's amp, and how each is taken out."""
