"""The manifest: a digest of each thing that a result depends on.

`--resume`, `merge`, `score`, a restart and the cache all compare this one value. Digests are taken
before anything is masked. The keys are ids, and differences.py has the words for them.
"""

import hashlib
import re
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

from mm_conformance.cases.model import Case
from mm_conformance.protocol.codec import digest
from mm_conformance.protocol.engine import EngineInfo
from mm_conformance.protocol.serving import Burst
from mm_conformance.settings.config import SELF_REFERENCE, Config
from mm_conformance.settings.declaration import Affected, settings_of
from mm_conformance.settings.target import Target
from mm_conformance.storage.redaction import is_secret_name, masked

Part = Literal["cases", "target", "reference", "share"]
Groups = dict[str, dict[str, str]]
"""Digests by a group's key, and then by name. A group's only digest has the empty name."""

WRITTEN = "written"
"""The marker in place of a file's hash if the engine wrote the file, such as a compiler's cache.

It is never reported as a difference.
"""

# Variables that say where an engine runs, keeps its files or listens, and what it logs.
_PLACING = re.compile(
    r"(VISIBLE_DEVICES|VISIBLE_MODULES|AFFINITY_MASK|THREADS_BIND|DEVICE_IDS?)$"
    r"|_(DIR|HOME|ROOT|HOST|IP|ADDR|IFNAME|VERBOSITY)$|_(PORT|LOG|LOGS|LOGGING)(_|$)"
)
# These credentials expire, and a new one gives the same access, so a change does not count.
_CREDENTIAL = re.compile(r"(HF|HUGGING_FACE_HUB|GITHUB)_TOKEN|\w+_API_KEY")
_DIGITS = 16


class Group(NamedTuple):
    """The id of a group of digests in a manifest.

    As a rule, two manifests are compared only in the groups that both of them have.
    """

    kind: str
    """What the digests are of, such as `versions`. differences.py lists all kinds."""
    target: str = ""
    """The label of the target that the group belongs to. It is empty for the run's own groups."""
    item: str = ""
    """The name of the setting, file or package that the group is for, or empty."""

    @property
    def key(self) -> str:
        """The group's id as a manifest stores it, such as `versions/vllm`."""
        quoted = (urllib.parse.quote(part, safe="", errors="surrogatepass") for part in self)
        return "/".join(quoted).rstrip("/")

    @staticmethod
    def of(key: str) -> "Group":
        """Return the group that has this `key`."""
        return Group(*map(urllib.parse.unquote, key.split("/", 2)))


@dataclass(frozen=True)
class Manifest:
    """Digests of what a run depends on, in four parts. `a | b` holds the groups of both.

    If both have a group with the same key, that of `b` replaces that of `a`.
    """

    cases: Groups = field(default_factory=dict)
    """The digests of the ids and the content of the cases, over all shards together."""
    target: Groups = field(default_factory=dict)
    """The digests of all that the targets' answers depend on."""
    reference: Groups = field(default_factory=dict)
    """The digests of all that the reference's scores depend on."""
    share: Groups = field(default_factory=dict)
    """The digests of what may differ between shards, such as which cases ran and on which card.

    `--resume` compares these digests, and `merge` does not.
    """

    def __or__(self, other: "Manifest") -> "Manifest":
        return Manifest(*(getattr(self, f.name) | getattr(other, f.name) for f in fields(self)))


def is_placing(variable: str) -> bool:
    """Return whether an environment variable's name says it sets devices, paths, hosts or logs.

    Examples are CUDA_VISIBLE_DEVICES and VLLM_PORT. Such variables may differ between shards.
    """
    return bool(_PLACING.search(variable))


def of_settings(config: Config) -> Manifest:
    """Return the manifest of the settings of a run and its targets, as each setting declares.

    The `reference` part gets only the choice of reference. `of_reference` covers the other settings
    that the reference depends on.
    """
    targets = {
        "target-list": [target.label for target in config.targets],
        "self-reference": config.reference == SELF_REFERENCE,
    }
    manifest = Manifest(
        target=_declared(config, "target") | _singles(targets),
        reference=_single(Group("setting", item="reference"), config.reference),
        share=_declared(config, "share"),
    )
    for target in config.targets:
        manifest |= _of_target_settings(target)
    return manifest


def of_schedule(bursts: Sequence[Burst]) -> Manifest:
    """Return the manifest of the schedule that `stress --schedule` replays, which may be empty."""
    return Manifest(target=_single(Group("setting", item="schedule"), bursts))


def of_release(version: str) -> Manifest:
    return Manifest(target=_singles({"release": version}))


def of_shard(config: Config) -> Manifest:
    return Manifest(share=_single(Group("setting", item="shard"), config.shard))


def of_cases(planned: Iterable[Case]) -> Manifest:
    """Return a manifest whose `share` part has a digest of each case, by the case's id."""
    return Manifest(share={"case": {case.id: case.digest()[:_DIGITS] for case in planned}})


def joined_cases(shards: Iterable[Manifest]) -> Manifest:
    """Return a manifest that holds only the digest of each case of these shards' manifests."""
    digests = {name: d for shard in shards for name, d in shard.share.get("case", {}).items()}
    return Manifest(share={"case": digests})


def of_selection(ids: Sequence[str], cases_digest: str | None) -> Manifest:
    """Return the manifest of the cases of all shards, from their ids and their content's digest."""
    content = {"case-content": cases_digest} if cases_digest else {}
    return Manifest(cases=_singles(content | {"case-choice": ids}))


def of_model(identity: str | None) -> Manifest:
    """Return the manifest of the model's files, which is empty if `identity` is None.

    `identity` is the model's commit on the hub, or a hash of its folder.
    """
    return Manifest(target=_singles({"model-files": identity} if identity else {}))


def of_lora(identity: str | None) -> Manifest:
    """Return the manifest of the LoRA adapter's files, given their hash, or None for no adapter.

    None gets a digest too, so that a run with an adapter differs from a run without.
    """
    return Manifest(target=_singles({"lora-files": identity}))


def of_adapters(adapters_digest: str | None) -> Manifest:
    """Return the manifest of the source code of the targets' engine adapters."""
    return Manifest(target=_singles({"adapters": adapters_digest}))


def of_embeddings(reference: Manifest) -> Manifest:
    """Return a manifest that makes the targets' answers depend on the reference's manifest.

    That is needed when the targets are sent embeddings that the reference computed.
    """
    return Manifest(target=_singles({"embedding-reference": reference}))


def of_engine(label: str, identity: str | None, info: EngineInfo) -> Manifest:
    """Return the manifest of what a target reports having loaded: its versions, device and so on.

    `identity` is the commit or the hash of the model that the target loaded.
    """
    irrelevant = "notes", "switches", "fixed", "outlives_worker", "prefill_chunk"
    facts = {f.name: getattr(info, f.name) for f in fields(info) if f.name not in irrelevant}
    versions, device = facts.pop("versions"), facts.pop("device")
    facts |= {"model_files": identity, "device_kind": device.partition(":")[0]}
    return Manifest(
        target=_group(Group("loaded", label), facts) | _group(Group("versions", label), versions),
        share=_single(Group("device", label), device),
    )


def of_engine_process(
    label: str, info: EngineInfo, code: Mapping[str, str], environ: Mapping[str, str]
) -> Manifest:
    """Return the manifest of a target's code, and of the environment variables that it inherits.

    `code` has a fingerprint of each package that the target runs. Of `environ`, only variables that
    are named after the libraries in `info.versions` count, such as VLLM_*. Of those, secrets,
    absolute paths, and variables that only set devices, ports or logging are left out.
    """
    prefixes = tuple(re.sub(r"\W", "_", name).upper() + "_" for name in info.versions)
    variables = {
        name: value
        for name, value in environ.items()
        if name.removeprefix("PY").startswith(prefixes)
        and not (is_secret_name(name) or is_placing(name) or value.startswith("/"))
    }
    groups: Groups = {}
    for package, identity in code.items():
        groups |= _single(Group("code", label, package), identity)
    return Manifest(target=groups | _group(Group("inherited-env", label), variables))


def of_files(label: str, hashes: Mapping[str, str]) -> Groups:
    """Return a group of digests for each of the user's files that an engine has read.

    `hashes` has each file's hash by the file's name, or `WRITTEN` if the engine wrote the file.
    `label` names the target, and is empty for the reference.
    """
    groups: Groups = {}
    for name, value in hashes.items():
        group = Group("file", label, name)
        groups |= {group.key: {"": WRITTEN}} if value == WRITTEN else _single(group, value)
    return groups


def of_weights(label: str, weights: str | None) -> Manifest:
    """Return the manifest of a target's own dequantised weights, given their hash."""
    return Manifest(target=_single(Group("weights", label), weights))


def of_reference(
    config: Config, identity: str, code: Mapping[str, str], lora: str | None = None
) -> Manifest:
    """Return the manifest of the model, code and settings that the reference's scores depend on.

    `identity` and `lora` identify the files of the model and of the LoRA adapter. `code` has a hash
    or a version of each package that the reference runs. The keys of the reference's cache are made
    from this manifest.
    """
    # Two cards of one kind compute the same.
    config = replace(config, reference_device=config.reference_device.partition(":")[0])
    files = _singles({"model-files": identity, "lora-files": lora})
    return Manifest(reference=files | _declared(config, "reference") | _group(Group("code"), code))


def of_reference_versions(info: EngineInfo) -> Manifest:
    return Manifest(reference=_group(Group("versions"), info.versions))


def _declared(config: Config, part: Affected) -> Groups:
    """Make a group of digests for each setting that affects this part of the manifest."""
    groups: Groups = {}
    for setting in settings_of(type(config)):
        if part in setting.affects:
            group, value = Group("setting", item=setting.name), getattr(config, setting.name)
            groups |= _group(group, value) if setting.kind is dict else _single(group, value)
    return groups


def _of_target_settings(target: Target) -> Manifest:
    def declared(part: Affected) -> dict[str, Any]:
        settings = (each for each in settings_of(Target) if part in each.affects)
        return {each.name: getattr(target, each.name) for each in settings}

    label, settings = target.label, declared("target")
    options = settings.pop("options")
    env = {n: v for n, v in settings.pop("env").items() if not _CREDENTIAL.fullmatch(n)}
    placing = {name: env.pop(name) for name in list(env) if is_placing(name)}
    return Manifest(
        target=_group(Group("target-settings", label), settings)
        | _group(Group("options", label), options)
        | _group(Group("env", label), env),
        share=_group(Group("placement", label), placing | declared("share")),
    )


def _singles(by_kind: Mapping[str, Any]) -> Groups:
    """Make a group with a single digest for each kind of group and value in `by_kind`."""
    return {kind: _digests({"": value}) for kind, value in by_kind.items()}


def _single(group: Group, value: Any) -> Groups:
    return _group(group, {"": value})


def _group(group: Group, values: Mapping[str, Any]) -> Groups:
    return {group.key: _digests(values)}


def _digests(values: Mapping[str, Any]) -> dict[str, str]:
    shown = masked(values)
    return {
        name: digest(value)[:_DIGITS]
        if digest(shown[name]) == digest(value)
        else _slow_digest(value)
        for name, value in values.items()
    }


def _slow_digest(secret: Any) -> str:
    """Return a short digest of a secret that is slow to try guesses against.

    Recordings are shared, so a quick hash could give the secret away.
    """
    content = digest(secret).encode()
    return hashlib.scrypt(content, salt=b"mm-conformance", n=1 << 14, r=8, p=1, dklen=4).hex()
