"""The built-in models. Each module's name is a value of `--model`."""
