"""The errors that the command line reports as a message instead of a traceback."""


class UserError(Exception):
    """A mistake in settings, data or a model. The message names the cause and the remedy."""


class UnreadableSample(UserError):
    """A sample that was sound when the data was checked can no longer be read."""


class TrainingError(Exception):
    """A run could not go on. Its last checkpoint is intact."""

    exit_status = 1
