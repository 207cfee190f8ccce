"""The `towers` command. Help and flag errors answer without importing TensorFlow."""
