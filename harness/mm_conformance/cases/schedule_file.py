"""Reads and writes the JSON file of a schedule, which `stress --schedule` replays."""

import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from mm_conformance.cases.model import Case
from mm_conformance.errors import InputError
from mm_conformance.inputs.jsonfile import read_json
from mm_conformance.inputs.schemas import checked, published_schema
from mm_conformance.protocol.codec import digest, from_data
from mm_conformance.protocol.serving import AT_ONCE, Arrival, Burst

_DIGITS = 8
SCHEDULE_FILES = f"schedule-{'[0-9a-f]' * _DIGITS}.json"
"""The shell pattern that the names of saved schedules match."""


def read_schedule(path: str) -> tuple[Burst, ...]:
    """Return the bursts in a schedule's file. Raise `InputError` if the file is bad."""
    data = checked(read_json(Path(path)), published_schema("schedule"), path)
    for burst in data["bursts"]:
        for arrival in burst["arrivals"]:
            if arrival.get("cancel", AT_ONCE) != AT_ONCE:
                arrival["cancel"] = int(arrival["cancel"])
    return tuple(from_data(Burst, burst) for burst in data["bursts"])


def refuse_unknown_requests(path: str, bursts: Sequence[Burst], cases: Sequence[Case]) -> None:
    """Raise `InputError` if the schedule in the file `path` names a request that `cases` lack."""
    counts = {case.id: len(case.requests) for case in cases}
    for number, burst in enumerate(bursts):
        for index, arrival in enumerate(burst.arrivals):
            place = f"{path}: bursts[{number}].arrivals[{index}]"
            if arrival.case not in counts:
                raise InputError(
                    f"{place}.case: this run has no case {arrival.case!r}. Name the cases that the "
                    "schedule was made for, and do not leave that one out."
                )
            if arrival.request >= counts[arrival.case]:
                raise InputError(
                    f"{place}.request: {arrival.case} has only {counts[arrival.case]}, and "
                    "requests count from 0. Correct the number, or use the version of the case "
                    "that the schedule was made for."
                )


def file_name(bursts: Sequence[Burst]) -> str:
    """Return the name under which a schedule is saved.

    The name holds a digest of the schedule, so a run never overwrites the schedule that it replays.
    """
    return f"schedule-{digest(bursts)[:_DIGITS]}.json"


def schedule_json(bursts: Sequence[Burst]) -> str:
    """Return the text of a schedule's file, with one request a line and no defaults."""

    def line(arrival: Arrival) -> str:
        values = ((each, getattr(arrival, each.name)) for each in fields(arrival))
        return json.dumps({each.name: value for each, value in values if value != each.default})

    def block(burst: Burst) -> str:
        idle = f'"idle": {burst.idle:g}, ' if burst.idle else ""
        lines = ",\n".join(f"      {line(arrival)}" for arrival in burst.arrivals)
        return f'    {{{idle}"arrivals": [\n{lines}\n    ]}}'

    blocks = ",\n".join(map(block, bursts))
    return f'{{\n  "format": 1,\n  "bursts": [\n{blocks}\n  ]\n}}\n'
