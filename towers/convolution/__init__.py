"""Fast convolution on CPUs. `routes.py` chooses among the other files."""
