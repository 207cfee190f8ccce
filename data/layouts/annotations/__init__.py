"""The files of labelling tools. Each is parsed into the same shapes, and drawn alike."""
