"""Keeps requests from a JSONL file out of what a run prints and posts.

An engine can quote a request in any spelling, and long after it has answered it. So no attempt is
made to find quotations: a private run withholds an engine's log and error messages as a whole.
"""

import re

from mm_conformance.cases.model import Case
from mm_conformance.settings.config import Config

_EXCEPTION = re.compile(r"[A-Z]\w{0,40}(Error|Exception)(?=:)")


def is_private(case: Case, config: Config) -> bool:
    """Return whether the case comes from a JSONL file, and `--show-requests` was not passed."""
    return case.line is not None and not config.show_requests


def shown_message(message: str, config: Config, *, may_quote: bool) -> str:
    """Return an error's message, or a notice in its place if it may quote a private request.

    The message is not searched. It is replaced if the run is private and `may_quote` says that it
    holds an engine's own words. The notice keeps the name of an exception that starts the message.
    """
    if not may_quote or not config.is_private:
        return message
    kind = f"{match[0]}; " if (match := _EXCEPTION.match(message)) else ""
    return (
        f"{kind}the message is withheld, since it may quote a private request. Read it in logs/, "
        "or pass --show-requests"
    )


def shown_log(log_tail: str, config: Config) -> str:
    """Return `log_tail` as it is, or an empty text if the run must withhold its requests."""
    return "" if config.is_private else log_tail
