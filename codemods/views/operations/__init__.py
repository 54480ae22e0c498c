"""What the operations of torch and Python do to abstract values. None runs the user's code."""
