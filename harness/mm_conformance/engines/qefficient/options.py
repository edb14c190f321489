"""The options of the `qefficient` engine."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class QEfficientOptions:
    """The `--engine-option`s of the `qefficient` engine."""

    stage: Literal["pytorch", "onnx", "qaic"] | None = None
    """The form of the model to test. None means `qaic` if `--device` is such a card or `qpc` is
    set, or else `onnx` if the `onnx` option is set, or else `pytorch`."""
    prompt_len: int = 128
    """The number of tokens in each chunk of a prompt's prefill."""
    ctx_len: int = 2048
    """The number of tokens that the KV cache holds for each request."""
    kv_offload: bool = False
    """Whether a vision model is split into two graphs: the vision encoder and the decoder."""
    full_batch_size: int | None = None
    """The number of slots for continuous batching. None runs one request at a time."""
    num_speculative_tokens: int = 0
    """The number of draft tokens that each decoding step takes. 0 turns speculation off."""
    processor: str | None = None
    """A checkpoint whose processor prepares the prompts and images, for a model that has no
    processor. None uses the target's model."""
    export_dir: str | None = None
    """The folder in which new exports and programs are kept. None uses a temporary folder."""
    onnx: str | list | None = None  # type: ignore[type-arg]
    """The path of an existing ONNX export, or None to export the model. With `kv_offload`, a list
    of the encoder's path and the decoder's path."""
    qpc: str | list | None = None  # type: ignore[type-arg]
    """The path of a program that is already compiled for the card, or None to compile the model.
    With `kv_offload`, a list of the encoder's path and the decoder's path."""
    device_group: tuple[int, ...] | None = None
    """The indices of the cards to run on. None takes the index in `--device`, if there is one."""
    compile_options: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for QEfficient's `compile`."""

    def __post_init__(self) -> None:
        # The graphs treat an input of one token as a decoding step, so a chunk must be longer.
        if not max(1, self.num_speculative_tokens) < self.prompt_len <= self.ctx_len:
            raise ValueError("prompt_len must exceed 1 and num_speculative_tokens, and fit ctx_len")
        if self.num_speculative_tokens < 0 or (self.full_batch_size or 0) < 0:
            raise ValueError("full_batch_size and num_speculative_tokens cannot be negative")
        for name, given in (("onnx", self.onnx), ("qpc", self.qpc)):
            if given and len(paths(given)) != (2 if self.kv_offload else 1):
                raise ValueError(f"{name} must be one path, or with kv_offload a list of two")


def paths(given: str | list[Any]) -> list[str]:
    """Return the value of an option that is one path or a list of paths, as a list."""
    return [given] if isinstance(given, str) else list(map(str, given))
