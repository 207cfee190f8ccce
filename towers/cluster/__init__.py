"""The hardware that a command runs on: CPUs, GPUs, Slurm, and the server between hosts."""
