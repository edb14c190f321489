"""A run's versions and settings by name, for a later run to be compared with."""

import json
from collections.abc import Iterator
from typing import Any

from mm_conformance.protocol.codec import to_data
from mm_conformance.reports.context import Context

_OF_THE_RUN = ("model", "lora", "layers", "repeat", "sample", "reference", "reference_options")


def settings_of(context: Context) -> dict[str, str]:
    if context.parts:
        each = ((name, settings_of(part)) for name, part in context.parts.items())
        return {f"{model}: {name}": text for model, own in each for name, text in own.items()}
    if not (config := context.config):
        return {}
    found = {name: getattr(config, name) for name in _OF_THE_RUN}
    found |= {"model files": context.revision, "policy": to_data(config.policy)}
    found["commit"] = " ".join(commit.sha for commit in context.tested.commits)
    for target, side in zip(config.targets, context.targets, strict=True):
        label = f"target {target.label}" if len(config.targets) > 1 else "target"
        found[label] = to_data(target) | {
            "name": None,
            "engine": side.engine,
            "device": side.device,
        }
        found[label] |= {"files": side.revision, "version of": side.versions}
    if reference := context.reference:
        found["reference's"] = {"device": reference.device, "version of": reference.versions}
    return dict(_flat("", found))


def _flat(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat(f"{name} {key}".lstrip(), item)
    elif value not in (None, "", [], ()):
        yield name, value if isinstance(value, str) else json.dumps(value)
