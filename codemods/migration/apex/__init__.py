"""What the code uses of apex, and how each use is taken out."""
