"""The errors that reach users: one message with a remedy, and an exit code."""

EXIT_CODES = {"pass": 0, "fail": 1, "error": 3}


class ConformanceError(Exception):
    """The work could not be done. This is the base class of the errors that reach users.

    Raised as itself, it means that the input is not at fault. `InputError` is for bad input.
    """

    exit_code = 3


class InputError(ConformanceError):
    """Bad usage or bad input. The message names the file, the field and the remedy."""

    exit_code = 2
