"""Settings: their schema, their sources, and how they are resolved into a job."""
