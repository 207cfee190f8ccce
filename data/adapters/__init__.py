"""Sources for data that no layout reads: arrays, Python objects, loose files and the demo."""
