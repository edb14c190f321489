"""Lists a run's versions and settings by name, so that `compare` can say which have changed."""

import json
from collections.abc import Iterator
from typing import Any

from mm_conformance.protocol.codec import to_data
from mm_conformance.results.tested import Provenance
from mm_conformance.settings.config import Config
from mm_conformance.settings.declaration import settings_of


def listed_settings(config: Config, tested: Provenance) -> dict[str, str]:
    """Return, by name and as text, the settings and versions that `compare` checks for changes.

    These are the fields of `config` that are declared `is_listed`, any load, the policy, the
    commit, the model's revision, each target's settings, and the engines' devices and versions.
    Nested values are flattened, and empty ones are left out.
    """
    found = {
        each.name: getattr(config, each.name) for each in settings_of(Config) if each.is_listed
    }
    if config.stress:
        load = "requests", "concurrency", "seed", "schedule"
        found["stress"] = {name: getattr(config, name) for name in load}
    found |= {"model files": tested.models[""].revision, "policy": to_data(config.policy)}
    found["commit"] = " ".join(commit.sha for commit in tested.commits)
    for target, side in zip(config.targets, tested.targets, strict=True):
        label = f"target {target.label}" if len(config.targets) > 1 else "target"
        loaded = {
            "name": None,
            "is_loaded": target.is_loaded or None,
            "engine": side.engine,
            "device": side.device,
        }
        found[label] = (
            to_data(target) | loaded | {"files": side.revision, "version of": side.versions}
        )
    for reference in tested.references:
        found["reference's"] = {"device": reference.device, "version of": reference.versions}
    return dict(_flat("", found))


def _flat(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat(f"{name} {key}".lstrip(), item)
    elif value not in (None, "", [], ()):
        yield name, value if isinstance(value, str) else json.dumps(value)
