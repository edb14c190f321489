"""The manifest: a digest of each thing that a result depends on.

`--resume`, `merge`, `score`, a restart and the cache all compare this one value. Digests are
taken before anything is masked.
"""

import functools
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from mm_conformance.cases.model import Case
from mm_conformance.protocol.codec import digest
from mm_conformance.protocol.engine import EngineInfo
from mm_conformance.settings.config import SELF_REFERENCE, Config
from mm_conformance.settings.target import Target
from mm_conformance.storage.redaction import is_secret_name, masked

Part = Literal["cases", "target", "reference", "share"]
Groups = dict[str, dict[str, str]]
"""Digests by group and name. A group that holds one value gives it the empty name."""

# Every other setting is in the manifest, so a new one is safe until it is listed here.
_HARMLESS = {
    # These count by the cases that they select, or by what a worker reports having loaded.
    *("cases", "only", "tags", "exclude", "prompts", "sample", "reference_python"),
    *("models", "name", "beside_private_requests"),
    # These change how a recording is judged or shown, and not what was observed.
    *("policy", "reference_answer", "diagnosis_seconds", "reproducer", "show_requests"),
    *("allow_paths", "allow_hosts", "load_timeout", "case_timeout", "overlap"),
    *("cache_dir", "cache_megabytes", "reference_gigabytes", "file"),
}
_OF_THE_REFERENCE = ("reference", "reference_options", "reference_device")
_OF_THE_SHARE = {"shard": "--shard", "embed_media": "--no-media"}
# Variables that say where an engine runs, keeps its files or listens, and what it logs.
_PLACING = re.compile(
    r"(VISIBLE_DEVICES|VISIBLE_MODULES|AFFINITY_MASK|THREADS_BIND|DEVICE_IDS?)$"
    r"|_(DIR|HOME|ROOT|HOST|IP|ADDR|IFNAME|VERBOSITY)$|_(PORT|LOG|LOGS|LOGGING)(_|$)"
)
# These expire, and another one opens the same door.
_CREDENTIAL = re.compile(r"(HF|HUGGING_FACE_HUB|GITHUB)_TOKEN|\w+_API_KEY")
_DIGITS = 16
# Each file and each package that an engine has loaded is a group of its own.
_OF_A_PROCESS = re.compile(r"(.+?)'s (file|code in) .+")
WRITTEN = "written"
"""Stands for the hash of a file that an engine wrote as it loaded, such as a compiler's cache."""


@dataclass(frozen=True)
class Manifest:
    cases: Groups = field(default_factory=dict)
    target: Groups = field(default_factory=dict)
    reference: Groups = field(default_factory=dict)
    share: Groups = field(default_factory=dict)
    """Which of the cases ran, and on which card: all that may differ between shards."""

    def __or__(self, other: "Manifest") -> "Manifest":
        return Manifest(*(getattr(self, f.name) | getattr(other, f.name) for f in fields(self)))


@dataclass(frozen=True)
class Difference:
    part: Part
    field: str

    def __str__(self) -> str:
        is_case = self.field.startswith("the case")
        part = "cases" if is_case else "target" if self.part == "share" else self.part
        return f"the {part}. What differs is {self.field}"


def is_placing(variable: str) -> bool:
    return bool(_PLACING.search(variable))


def difference(
    one: Manifest, other: Manifest, *parts: Part, only_shared: bool = False
) -> Difference | None:
    """Find the first difference in these parts.

    A group that only one side has is left out, unless the other side had the chance to have it.
    With `only_shared` it is always left out.
    """
    for part in parts:
        ours: Groups = getattr(one, part)
        theirs: Groups = getattr(other, part)
        for group in {**ours, **theirs}:
            if group not in ours or group not in theirs:
                has_it, lacks_it = (ours, theirs) if group in ours else (theirs, ours)
                is_lacking = _would_have(lacks_it, group) and WRITTEN not in has_it[group].values()
                if is_lacking and not only_shared:
                    return Difference(part, group)
                continue
            for name in sorted({*ours[group], *theirs[group]}):
                digests = ours[group].get(name), theirs[group].get(name)
                if digests[0] != digests[1] and WRITTEN not in digests:
                    return Difference(part, f"{group} {name}".rstrip())
    return None


def _would_have(groups: Groups, group: str) -> bool:
    """Whether the group is a file or a package of a process that these groups describe too."""
    if not (match := _OF_A_PROCESS.fullmatch(group)):
        return False
    return any(f"{match[1]}'s {sign}" in groups for sign in ("inherited variable", "code in"))


def of_settings(config: Config) -> Manifest:
    manifest = Manifest(reference=_singles({"--reference": config.reference}))
    for setting in fields(config):
        name, value = setting.name, getattr(config, setting.name)
        if name in _OF_THE_SHARE:
            manifest |= Manifest(share=_singles({_OF_THE_SHARE[name]: value}))
        elif name not in (*_HARMLESS, *_OF_THE_REFERENCE, "targets"):
            manifest |= Manifest(target=_singles({f"--{name.replace('_', '-')}": value}))
    labels = [target.label for target in config.targets]
    against_itself = config.reference == SELF_REFERENCE
    manifest |= Manifest(
        target=_singles({"the list of targets": labels, "--reference self": against_itself})
    )
    return functools.reduce(Manifest.__or__, map(_of_target_settings, config.targets), manifest)


def of_shard(config: Config) -> Manifest:
    return Manifest(share=_singles({"--shard": config.shard}))


def of_cases(planned: Iterable[Case]) -> Manifest:
    return Manifest(share={"the case": {case.id: case.digest()[:_DIGITS] for case in planned}})


def joined_cases(shards: Iterable[Manifest]) -> Manifest:
    digests = {name: d for shard in shards for name, d in shard.share["the case"].items()}
    return Manifest(share={"the case": digests})


def of_selection(ids: Sequence[str], cases_digest: str | None) -> Manifest:
    """Of all shards' cases together."""
    content = {"a case or its media": cases_digest} if cases_digest else {}
    return Manifest(cases=_singles(content) | {"the choice of cases": _group({"": ids})})


def of_model(identity: str | None) -> Manifest:
    return Manifest(target=_singles({"the model's files": identity} if identity else {}))


def of_lora(identity: str | None) -> Manifest:
    return Manifest(target=_singles({"the LoRA adapter's files": identity}))


def of_adapters(adapters_digest: str | None) -> Manifest:
    return Manifest(target=_singles({"the target's adapter": adapters_digest}))


def of_embeddings(reference: Manifest) -> Manifest:
    return Manifest(target=_singles({"the reference that made the embeddings": reference}))


def of_engine(label: str, identity: str | None, info: EngineInfo) -> Manifest:
    """What a target says that it has loaded."""
    unsaid = "notes", "switches", "fixed"
    facts = {f.name: getattr(info, f.name) for f in fields(info) if f.name not in unsaid}
    versions, device = facts.pop("versions"), facts.pop("device")
    facts |= {"model files": identity, "kind of device": device.partition(":")[0]}
    return Manifest(
        target={f"{label}'s loaded": _group(facts), f"{label}'s version of": _group(versions)},
        share=_singles({f"{label}'s loaded device": device}),
    )


def of_engine_process(
    label: str, info: EngineInfo, code: Mapping[str, str], environ: Mapping[str, str]
) -> Manifest:
    """Its code, and the variables that are named after its libraries, as VLLM_* are."""
    prefixes = tuple(re.sub(r"\W", "_", name).upper() + "_" for name in info.versions)
    variables = {
        name: value
        for name, value in environ.items()
        if name.removeprefix("PY").startswith(prefixes)
        and not (is_secret_name(name) or _PLACING.search(name) or value.startswith("/"))
    }
    sources = _singles({f"{label}'s code in {name}": value for name, value in code.items()})
    return Manifest(target={**sources, f"{label}'s inherited variable": _group(variables)})


def of_files(label: str, hashes: Mapping[str, str]) -> Groups:
    return {
        f"{label}'s file {name}": {"": WRITTEN} if value == WRITTEN else _group({"": value})
        for name, value in hashes.items()
    }


def of_weights(label: str, weights: str | None) -> Manifest:
    return Manifest(target=_singles({f"{label}'s dequantised weights": weights}))


def of_reference(
    config: Config, identity: str, code: Mapping[str, str], lora: str | None = None
) -> Manifest:
    """All that a score depends on beside its request. The cache's keys are made from this."""
    settings = {"--layers": config.layers, "--trust-remote-code": config.trust_remote_code}
    device = config.reference_device.partition(":")[0]
    facts = {"the model's files": identity, **settings, "--reference-device": device}
    facts |= {"the LoRA adapter's files": lora}
    groups = {"--reference-option": config.reference_options, "the reference's code in": code}
    return Manifest(reference=_singles(facts) | {name: _group(g) for name, g in groups.items()})


def of_reference_versions(info: EngineInfo) -> Manifest:
    return Manifest(reference={"the reference's version of": _group(info.versions)})


def _of_target_settings(target: Target) -> Manifest:
    label, settings = target.label, {f.name: getattr(target, f.name) for f in fields(target)}
    env = {n: v for n, v in settings.pop("env").items() if not _CREDENTIAL.fullmatch(n)}
    placing = {name: env.pop(name) for name in list(env) if _PLACING.search(name)}
    options, python = settings.pop("options"), settings.pop("python")
    return Manifest(
        target={
            f"{label}'s": _group(settings),
            f"{label}'s option": _group(options),
            f"{label}'s variable": _group(env),
        },
        share={f"{label}'s setting": _group({**placing, "python": python})},
    )


def _singles(values: Mapping[str, Any]) -> Groups:
    return {name: _group({"": value}) for name, value in values.items()}


def _group(values: Mapping[str, Any]) -> dict[str, str]:
    shown = masked(values)
    return {
        name: digest(value)[:_DIGITS] if digest(shown[name]) == digest(value) else _costly(value)
        for name, value in values.items()
    }


def _costly(secret: Any) -> str:
    """A short digest that is slow to try guesses against, since recordings are passed around."""
    content = digest(secret).encode()
    return hashlib.scrypt(content, salt=b"mm-conformance", n=1 << 14, r=8, p=1, dklen=4).hex()
