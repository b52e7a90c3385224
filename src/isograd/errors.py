"""Errors that reach the user as one message, with no traceback."""

import traceback


class IsogradError(Exception):
    """The message says what was found and what to do."""


class ConfigError(IsogradError):
    """A bad setting. The command line adds the file and line that set `key`."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(key, message)
        self.key = key
        self.message = message

    def __str__(self) -> str:
        return self.message


def describe(error: BaseException) -> str:
    """The message of one of ours, and the traceback of anything else."""
    if isinstance(error, IsogradError):
        return f"error: {error}"
    return "".join(traceback.format_exception(error)).rstrip()
