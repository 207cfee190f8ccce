"""Running a job: settings, the run folder, checkpoints, the loop and its hooks."""
