"""A request that is answered with an error."""

from __future__ import annotations


class Refusal(Exception):
    """`cause` says what is wrong and what to do, in words for someone who knows no API.

    A UserError counts as one with the status 400.
    """

    def __init__(self, status: int, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.status, self.cause = status, cause
