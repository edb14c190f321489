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
        f"The engine to test: a name, module:Class or file.py:Class. Default: {DEFAULT_ENGINE}.",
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
        "The target's precision.",
        Flag("Target", (*STARTING_TARGETS, "init")),
        choices=DTYPES,
        repeated="always",
    )
    model: str | None = setting(
        None,
        "The converted or quantised copy that the target runs. Default: the reference's model.",
        Flag("Target", STARTING_TARGETS, "ID_OR_DIR", "--target-model"),
        path="model",
    )
    python: str | None = setting(
        None,
        "The interpreter that has the engine.",
        Flag("Target", (*STARTING_TARGETS, "doctor"), "PATH", "--engine-python"),
        path="program",
        affects=("share",),
    )
    options: dict[str, Any] = setting(
        {},
        "Pass an option to the engine. In a flag, the value is JSON where it parses.",
        Flag("Target", STARTING_TARGETS, name="--engine-option"),
    )
    env: dict[str, str] = setting(
        {},
        "Set a variable for the engine's process.",
        Flag("Target", STARTING_TARGETS, name="--engine-env"),
    )
    declare: tuple[str, ...] = setting(
        (),
        f"How else the target computes: {DECLARATIONS}.",
        Flag("Target", STARTING_TARGETS, "WORD", separator=","),
    )
    lacks: tuple[str, ...] = setting(
        (),
        "Skip a modality that the target lacks.",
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
