"""The errors that the command line reports as a message instead of a traceback."""

import contextlib
from collections.abc import Iterator


class UserError(Exception):
    """A mistake in settings, data or a model. The message names the cause and the remedy."""


class UnreadableSample(UserError):
    """A sample that was sound when the data was checked can no longer be read."""


class TrainingError(Exception):
    """A run could not go on. Its last checkpoint is intact."""

    exit_status = 1


@contextlib.contextmanager
def needing_extra(extra: str, feature: str) -> Iterator[None]:
    """For the imports of packages that only an extra installs."""
    try:
        yield
    except ImportError as error:
        raise UserError(
            f'{feature} needs {error.name}. In the checkout, run: pip install ".[{extra}]"'
        ) from None
