"""What `towers data` and `towers prepare` do."""
