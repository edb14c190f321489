"""Says which files of a model on the Hugging Face hub each engine loads."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

DECODER, EMBEDDING, ENCODER = "decoder_model_merged", "embed_tokens", "encoder_model"
VISION_ENCODER, WHOLE_MODEL = "vision_encoder", "model"
ONNX_PARTS = (DECODER, WHOLE_MODEL, EMBEDDING, VISION_ENCODER, ENCODER)
"""The graphs that an ONNX export may have, by the names that the hub's exports use."""
SNAPSHOT_PATTERNS = tuple(f"*.{k}" for k in ("json", "txt", "jinja", "model", "py", "safetensors"))
"""The files that the command `Snapshot` downloads, in any folder."""
SNAPSHOT, NO_WEIGHTS = "@snapshot", "@no-weights"
"""Two values of `Use.engine`: for the command `Snapshot`, and for what needs only the tokenizer."""

_SMALL = ("*.json", "*.txt", "*.jinja", "*.model", "*.model.v*", "*.py", "*.tiktoken")
# These prefer Mistral's own layout of the weights, where a model has both.
_LIKE_VLLM = ("vllm", "spyre", "openai")


@dataclass(frozen=True)
class Use:
    """One user of a model's files."""

    engine: str = "transformers"
    onnx_variants: dict[str, str] = field(default_factory=dict)
    """For `onnxruntime`, the suffix of each graph's file name, such as `fp16`."""

    @property
    def is_plain(self) -> bool:
        """Whether this use is known to need no other weights than transformers does."""
        return self.engine not in ("onnxruntime", "openvino", SNAPSHOT)


@dataclass(frozen=True)
class HubModel:
    """What a worker has found out about a model on the hub."""

    commit: str
    unreachable: str = ""
    """Why the hub could not be reached, so that this machine's copy stands. Empty if it could."""
    missing: dict[str, int] = field(default_factory=dict)
    """The size in bytes of each file that is needed and is not on this machine, by its name."""
    folder: str = ""
    """The folder of the commit's files, within the hub's cache on this machine."""


def onnx_names(variants: Mapping[str, str]) -> dict[str, str]:
    """Return the file name of each graph of an ONNX export, given the suffixes of some of them."""
    return {
        part: f"{part}_{variants[part]}.onnx" if variants.get(part) else f"{part}.onnx"
        for part in ONNX_PARTS
    }


def onnx_patterns(variants: Mapping[str, str]) -> list[str]:
    """Return the patterns of an export's graphs, and of their weights, such as model.onnx_data."""
    return [
        f"{folder}{name}*" for name in onnx_names(variants).values() for folder in ("onnx/", "")
    ]


def needed_files(files: Collection[str], use: Use) -> list[str]:
    """Return those of a model's `files` that this use loads.

    A plugin is taken to load the same files as transformers does.
    """

    def matching(*patterns: str, anywhere: bool = False) -> list[str]:
        among = (name for name in files if anywhere or "/" not in name)
        return [name for name in among if any(fnmatchcase(name, each) for each in patterns)]

    if use.engine == SNAPSHOT:
        return matching(*SNAPSHOT_PATTERNS, anywhere=True)
    small = matching(*_SMALL) + matching("additional_chat_templates/*", anywhere=True)
    if use.engine == NO_WEIGHTS:
        return small
    if use.engine == "onnxruntime":
        return small + matching(*onnx_patterns(use.onnx_variants), anywhere=True)
    if use.engine == "openvino" and matching("openvino_*.xml"):
        return small + matching("openvino_*.xml", "openvino_*.bin")
    usual = matching("model*.safetensors") if use.engine not in _LIKE_VLLM else []
    return small + (usual or matching("*.safetensors") or matching("pytorch_model*.bin"))
