"""Works out which date a target put in its prompt, if the target read its own clock."""

import re
from collections.abc import Sequence
from datetime import date, datetime, timedelta, timezone

_FORMAT = re.compile(r"""strftime_now\s*\(\s*(["'])(.*?)\1""")
_TIME_OF_DAY = re.compile(r"(%-?[HIMSpRTX](?:.*%-?[HIMSpRTX])?)")
_SECONDS_A_DAY = 86400
_MOST_CANDIDATES = 3


def today() -> str:
    return date.today().isoformat()


def today_in_utc() -> str:
    return datetime.now(timezone.utc).date().isoformat()


def days_around(day_in_utc: str) -> list[str]:
    """Return this ISO date, the next and the previous, which cover that UTC day in all zones."""
    return [(date.fromisoformat(day_in_utc) + timedelta(n)).isoformat() for n in (0, 1, -1)]


def dates_in(prompt: str, template: str, near: str) -> list[str]:
    """Return up to three dates, or dates with times, that the chat template may have printed.

    The candidate that accounts for the most text in `prompt` comes first. Only a date that some
    clock showed on the UTC day `near` counts, since any other date is a fault. A date that is
    written in `template` itself does not count either: a template prints such a fallback for an
    engine that gives it no clock, which is a fault too. If no date is found in the prompt, `near`
    is assumed. If the template prints a time of day and none is found, the list is empty.
    """
    pieces = [_TIME_OF_DAY.split(match[2]) for match in _FORMAT.finditer(template)]
    day_formats = [piece for split in pieces for piece in split[::2] if "%" in piece]
    time_formats = [piece for split in pieces for piece in split[1::2]]
    start = datetime.fromisoformat(near)
    days = list(map(datetime.fromisoformat, days_around(near)))
    moments = _best(days, day_formats, prompt, template) or [start]
    if time_formats:
        seconds = [moments[0] + timedelta(seconds=n) for n in range(_SECONDS_A_DAY)]
        return [each.isoformat() for each in _best(seconds, time_formats, prompt, template)]
    return [day.date().isoformat() for day in moments]


def _best(
    moments: Sequence[datetime], formats: Sequence[str], prompt: str, template: str
) -> list[datetime]:
    """Return up to three moments that, printed in `formats`, match the most text in the prompt.

    The best comes first, and a moment that matches nothing is left out. Text that is in the chat
    template itself does not count. In a tie, the moment listed first wins.
    """
    by_text = {tuple(map(moment.strftime, formats)): moment for moment in reversed(moments)}
    order = {moment: n for n, moment in enumerate(moments)}
    found = {
        moment: sum(len(text) for text in texts if text in prompt and text not in template)
        for texts, moment in by_text.items()
    }
    ranked = sorted(filter(found.get, found), key=lambda moment: (-found[moment], order[moment]))
    return ranked[:_MOST_CANDIDATES]
