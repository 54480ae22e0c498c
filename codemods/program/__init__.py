"""Facts about the code, worked out on ``ast``. Nothing here imports or runs what it reads."""
