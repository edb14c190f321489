"""The settings of one engine under test. declaration.py explains how each is declared."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mm_conformance.protocol.precision import DECLARATIONS, DTYPES
from mm_conformance.settings.declaration import STARTING_TARGETS, Flag, documented, setting

if TYPE_CHECKING:
    from mm_conformance.protocol.engine import Engine

    _NameOrEngine = str | Engine
else:
    # `run_cases` puts a name in place of a loaded engine, before the settings are checked.
    _NameOrEngine = str

DEFAULT_ENGINE = "transformers"


@documented
@dataclass(frozen=True)
class Target:
    """An engine under test, with its device and its precision.

    In Python, `engine` may also be an engine that is already loaded: any object with `info` and
    `generate`, such as `adapt(llm)`. It runs in the caller's process, and is held to the dtype that
    it reports.
    """

    name: str | None = setting(
        None, "The target's name in reports and for --target. Default: the engine's.", least=1
    )
    engine: _NameOrEngine | None = setting(
        None,
        "The engine to test: a name such as vllm, or your own plugin as module:Class or "
        f"file.py:Class. Default: {DEFAULT_ENGINE}.",
        Flag("Target", (*STARTING_TARGETS, "doctor", "init"), "NAME"),
        path="adapter",
    )
    device: str | None = setting(
        None,
        "Run on this device, such as cuda. It is an error if the engine uses another.",
        Flag("Target", (*STARTING_TARGETS, "doctor"), "NAME"),
    )
    dtype: str = setting(
        "bfloat16",
        "The number format in which the target computes.",
        Flag("Target", (*STARTING_TARGETS, "init")),
        choices=DTYPES,
        repeated="always",
    )
    model: str | None = setting(
        None,
        "A converted or quantised copy of the model, for the target to run. Default: the same as "
        "--model.",
        Flag("Target", STARTING_TARGETS, "ID_OR_DIR", "--target-model"),
        path="model",
    )
    python: str | None = setting(
        None,
        "The Python interpreter that has the engine's libraries. Default: the one that runs this "
        "command.",
        Flag("Target", (*STARTING_TARGETS, "doctor"), "PATH", "--engine-python"),
        path="program",
        affects=("share",),
    )
    options: dict[str, Any] = setting(
        {},
        "Pass an option to the engine. In a flag, a value that is valid JSON is read as JSON, and "
        "any other as text.",
        Flag("Target", STARTING_TARGETS, name="--engine-option"),
    )
    env: dict[str, str] = setting(
        {},
        "Set an environment variable for the engine's process.",
        Flag("Target", STARTING_TARGETS, name="--engine-env"),
    )
    declare: tuple[str, ...] = setting(
        (),
        "Say that the target rounds more than its dtype does, so that the noise floor allows for "
        f"it: {DECLARATIONS}.",
        Flag("Target", STARTING_TARGETS, "WORD", separator=","),
    )
    lacks: tuple[str, ...] = setting(
        (),
        "Skip the cases with this modality, because the target does not support it.",
        Flag("Target", STARTING_TARGETS),
        choices=("image", "video", "audio"),
    )
    is_loaded: bool = setting(
        False, "A run sets this if it was given an engine that is already loaded.", places=()
    )

    @property
    def engine_name(self) -> str:
        """The `engine` setting, or `transformers` if it is not set."""
        return str(self.engine or DEFAULT_ENGINE)

    @property
    def label(self) -> str:
        """The target's name in recordings and reports: its `name`, or else its engine's."""
        return self.name or self.engine_name
