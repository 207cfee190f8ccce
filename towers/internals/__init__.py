"""Process set-up, and every private name of another library that this one uses."""
