"""The models of a program, the dtypes of its tensors, and the code that needs autocast."""
