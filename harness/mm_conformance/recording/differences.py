"""Finds where two manifests differ, and says so in words."""

from dataclasses import dataclass

from mm_conformance.protocol.commands import ADAPTER_CLASS, ADAPTER_CODE, NAMED_BY
from mm_conformance.recording.manifest import WRITTEN, Group, Groups, Manifest, Part
from mm_conformance.settings.config import Config
from mm_conformance.settings.declaration import settings_of

# The words for each kind of group. They are never stored or compared, so they can change freely.
_KINDS = {
    "release": "the release that wrote them",
    "case": "the case",
    "case-choice": "the choice of cases",
    "case-content": "a case or its media",
    "first-case-content": "the cases' content",
    "setting": "{flag}",
    "target-list": "the list of targets",
    "self-reference": "--reference self",
    "model-files": "the model's files",
    "lora-files": "the LoRA adapter's files",
    "adapters": "the target's adapter",
    "embedding-reference": "the reference that made the embeddings",
    "target-settings": "{owner}'s",
    "options": "{owner}'s option",
    "env": "{owner}'s variable",
    "inherited-env": "{owner}'s inherited variable",
    "placement": "{owner}'s setting",
    "loaded": "{owner}'s loaded",
    "device": "{owner}'s loaded device",
    "versions": "{owner}'s version of",
    "code": "{owner}'s code in {item}",
    "file": "{owner}'s file {item}",
    "weights": "{owner}'s dequantised weights",
}
_NAMES = {
    "model_files": "model files",
    "device_kind": "kind of device",
    ADAPTER_CODE: "the adapter",
    ADAPTER_CLASS: "the class",
}
_OF_CASES = ("case", "first-case-content")


@dataclass(frozen=True)
class Difference:
    """One thing in which two manifests differ. Its string completes "They differ in …"."""

    part: Part
    group: Group
    name: str = ""
    """The name of the digest within the group. It is empty if the group holds one value."""

    @property
    def what(self) -> str:
        """The thing that differs, in words, such as "vllm's version of torch"."""
        kind, target, item = self.group
        flags = {each.name: each.flag_name for each in settings_of(Config)}
        words = _KINDS.get(kind, "{kind}").format(
            kind=kind,
            owner=target or "the reference",
            item=words_for(item),
            flag=flags.get(item, item),
        )
        name = words_for(self.name) if kind in ("loaded", "code") else self.name
        return f"{words.rstrip()} {name}".rstrip()

    def __str__(self) -> str:
        part = "target" if self.part == "share" else self.part
        return (
            f"the {'cases' if self.group.kind in _OF_CASES else part}. What differs is {self.what}"
        )


def words_for(name: str) -> str:
    """Return a name from a manifest as a message words it, such as "the adapter" for `@adapter`.

    Only a few special names have such words. Other names stay as they are.
    """
    if name.startswith(NAMED_BY):
        return f"that {name.removeprefix(NAMED_BY)} names"
    return _NAMES.get(name, name)


def difference(
    one: Manifest, other: Manifest, *parts: Part, only_shared: bool = False
) -> Difference | None:
    """Return the first difference between these parts of two manifests, or None.

    A group of digests that only one manifest has is ignored, unless it is for a file or a package
    of a process that both manifests describe. With `only_shared`, such a group is always ignored. A
    file that an engine wrote itself is never a difference.
    """
    for part in parts:
        ours: Groups = getattr(one, part)
        theirs: Groups = getattr(other, part)
        for key in {**ours, **theirs}:
            if key not in ours or key not in theirs:
                has_it, lacks_it = (ours, theirs) if key in ours else (theirs, ours)
                is_lacking = _would_have(lacks_it, key) and WRITTEN not in has_it[key].values()
                if is_lacking and not only_shared:
                    return Difference(part, Group.of(key))
                continue
            for name in sorted({*ours[key], *theirs[key]}):
                digests = ours[key].get(name), theirs[key].get(name)
                if digests[0] != digests[1] and WRITTEN not in digests:
                    return Difference(part, Group.of(key), name)
    return None


def _would_have(groups: Groups, key: str) -> bool:
    """Return whether the absence of `key` from `groups` would show a difference between two runs.

    That is so if the key is for a file or a package of some engine, and `groups`, one part of a
    manifest, describes that engine's process and so lists what the engine used.
    """
    kind, target, item = Group.of(key)
    if kind not in ("file", "code") or not item:
        return False
    # Every description of a process has one of these groups.
    return Group("inherited-env", target).key in groups or Group("code", target).key in groups
