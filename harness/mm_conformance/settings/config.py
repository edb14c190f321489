"""The settings that say what to run, and how. declaration.py explains how each is declared."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mm_conformance.inputs import limits
from mm_conformance.settings.declaration import (
    JUDGING,
    LOADING_MODELS,
    RECORDING,
    SCORING,
    SELECTING,
    STRESSING,
    Flag,
    documented,
    setting,
)
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import Target

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CONFIG_FILE = "mm-conformance.json"
DEFAULT_OUT = "mm-conformance-out"
SELF_REFERENCE = "self"
DEFAULT_SUITE, SERVING_SUITE = "@smoke", "@serving"
JSONL_SUFFIXES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")


def default_cache_dir() -> str:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return os.environ.get("MM_CONFORMANCE_CACHE_DIR") or str(Path(base) / "mm-conformance")


@documented
@dataclass(frozen=True)
class Config:
    """All settings of a run. The fields are named as the flags of `mm-conformance run` are."""

    # Users pass these by position too, so a new field goes at the end.
    # The settings that choose cases affect nothing: the manifest holds the chosen cases themselves.
    cases: tuple[str, ...] = setting(
        (),
        "Case files, JSONL files of chat requests, folders, or suites such as @smoke.",
        path="cases",
        affects=(),
    )
    only: tuple[str, ...] = setting(
        (),
        "Run only the cases whose id matches this pattern, such as 'video/*'.",
        Flag("Cases", SELECTING, "PATTERN"),
        places=(),
        affects=(),
        repeated="never",
    )
    tags: tuple[str, ...] = setting(
        (),
        "Run only the cases that have this tag, or this modality: image, video or audio.",
        Flag("Cases", SELECTING, "TAG", "--tag"),
        places=(),
        affects=(),
        repeated="never",
    )
    shard: str | None = setting(
        None,
        "Run only one of several equal parts of the cases, such as 2/4. `merge` joins the parts.",
        Flag("Cases", (*SELECTING, "score"), "I/N"),
        places=(),
        affects=("share",),
        repeated="never",
    )
    # The reference's part of the manifest holds the model's files, and not the name or revision.
    model: str = setting(
        DEFAULT_MODEL,
        "The model that the reference runs: a Hugging Face id or a folder.",
        Flag("Model", LOADING_MODELS, "ID_OR_DIR"),
        path="model",
        affects=("target",),
        is_listed=True,
    )
    revision: str | None = setting(
        None,
        "The branch, tag or commit of the model on the Hugging Face hub.",
        Flag("Model", LOADING_MODELS, "NAME"),
        affects=("target",),
    )
    trust_remote_code: bool = setting(
        False,
        "Allow the model's repository to run its own Python code.",
        Flag("Model", LOADING_MODELS),
        runs_code=True,
    )
    layers: int | None = setting(
        None,
        "Keep only this many layers of the language model, in both the target and the reference.",
        Flag("Model", RECORDING, "N"),
        least=1,
        is_listed=True,
    )
    targets: tuple[Target, ...] = setting(
        (Target(),),
        (
            "The engines to test. List the stages of a port in order, and the reports name the "
            "first that does not conform."
        ),
        least=1,
        affects=(),
    )
    # The manifest has its own group for this, since `self` shares the cache of `transformers`.
    reference: str = setting(
        "transformers",
        "The engine that the target is compared with. `self` compares the target's answers to "
        "embeddings with its own answers to the raw media.",
        Flag("Reference", LOADING_MODELS, "NAME"),
        path="adapter",
        affects=(),
        is_listed=True,
    )
    # The manifest holds the code that the interpreter has loaded.
    reference_python: str | None = setting(
        None,
        "The Python interpreter that has the reference's libraries. Default: the one that runs "
        "this command.",
        Flag("Reference", (*LOADING_MODELS, "doctor"), "PATH"),
        path="program",
        affects=(),
    )
    reference_answer: bool = setting(
        False,
        "Let the reference generate its own answer too, and show it in the reports.",
        Flag("Output", SCORING),
        places=(),
        affects=(),
        repeated="never",
    )
    policy: Policy = setting(Policy(), "The rule by which the run is judged.", affects=())
    repeat: int = setting(
        1,
        "Run each case this many times, and judge it by its worst attempt.",
        Flag("Running", RECORDING, "N"),
        least=1,
        most=limits.REPEATS,
        places=("top",),
        affects=("target",),
        is_listed=True,
    )
    allow_paths: tuple[str, ...] = setting(
        (),
        "Let cases use media files from this folder too.",
        Flag("Cases", (*SELECTING, "score"), "DIR", "--allow-path"),
        path="path",
        places=("top",),
        affects=(),
    )
    allow_hosts: tuple[str, ...] = setting(
        (),
        "Let cases download media from this host, although its address is private.",
        Flag("Cases", (*SELECTING, "score"), "HOST", "--allow-host"),
        places=("top",),
        affects=(),
    )
    load_timeout: float = setting(
        1800.0,
        "Give up if loading a model takes more seconds than this.",
        Flag("Running", LOADING_MODELS, "SECONDS"),
        above=0,
        affects=(),
    )
    case_timeout: float = setting(
        600.0,
        "Treat a case as hung if it takes more seconds than this.",
        Flag("Running", LOADING_MODELS, "SECONDS"),
        above=0,
        affects=(),
    )
    diagnosis_seconds: float | None = setting(
        None,
        "The most seconds to spend on finding the cause of a failure; 0 switches the diagnosis "
        "off. Default: 180, plus ten times the time that each target took to load.",
        Flag("Diagnosis", SCORING, "N"),
        least=0,
        places=("top",),
        affects=(),
        repeated="never",
    )
    embed_media: bool = setting(
        True,
        "Keep previews of the media in the recording and the report.",
        Flag(
            "Output",
            SCORING,
            name="--no-media",
            help="Keep previews of the media out of the recording and the report.",
        ),
        places=("top",),
        affects=("share",),
    )
    overlap: bool | None = setting(
        None,
        "Let the reference work while the target runs. By default it does so if the target is on "
        "an accelerator and the machine has 4 cores, and while a diagnosis restarts the target.",
        Flag("Running", ("run", "stress"), name="--overlap/--no-overlap"),
        places=(),
        affects=(),
        repeated="never",
    )
    cache_dir: str | None = setting(
        None,
        "The folder in which the reference's results are kept for later runs. Default: "
        "~/.cache/mm-conformance.",
        Flag("Reference", (*LOADING_MODELS, "validate"), "DIR"),
        path="path",
        places=(),
        affects=(),
        repeated="never",
    )
    cache_megabytes: int = setting(
        2048,
        "The size in megabytes beyond which the cache drops its least used entries.",
        Flag("Reference", LOADING_MODELS, "N"),
        least=1,
        places=(),
        affects=(),
        repeated="never",
    )
    file: str | None = setting(
        None, "The config file that these settings were read from.", places=(), affects=()
    )
    exclude: tuple[str, ...] = setting(
        (),
        "Leave out the cases whose id matches this pattern, such as 'video/*'. Every report lists "
        "them.",
        Flag("Cases", SELECTING, "PATTERN", adds=True),
        affects=(),
    )
    reference_gigabytes: float | None = setting(
        None,
        "The most memory that the reference may use. If its weights do not fit, it streams them "
        "from disk. Default: the memory that is free.",
        Flag("Reference", LOADING_MODELS, "N"),
        above=0,
        affects=(),
    )
    reference_options: dict[str, Any] = setting(
        {},
        "Pass an option, such as head_dim, to the reference.",
        Flag("Reference", LOADING_MODELS, name="--reference-option"),
        affects=("reference",),
        is_listed=True,
    )
    reference_device: str = setting(
        "cpu",
        "Run the reference on this device. Name only an accelerator that you trust to compute "
        "float32 correctly.",
        Flag("Reference", LOADING_MODELS, "NAME"),
        least=1,
        affects=("reference",),
    )
    prompts: tuple[str, ...] = setting(
        (),
        "Make a case of each image, video and audio file among CASES, with this prompt.",
        Flag("Cases", SELECTING, "TEXT", "--prompt"),
        affects=(),
    )
    sample: int | None = setting(
        None,
        "Run only this many cases of each JSONL file or folder of media. The same ones are chosen "
        "each time.",
        Flag("Cases", SELECTING, "N"),
        least=1,
        affects=(),
        is_listed=True,
    )
    lora: str | None = setting(
        None,
        "Apply this LoRA adapter in both the target and the reference: a Hugging Face id or a "
        "folder.",
        Flag("Model", LOADING_MODELS, "ID_OR_DIR"),
        least=1,
        path="model",
        affects=("target",),
        is_listed=True,
    )
    models: tuple["Config", ...] = setting(
        (),
        "The settings of each of several models. If there are any, only those models are run.",
        most=256,
        places=("top",),
        affects=(),
    )
    name: str | None = setting(
        None,
        "The model's name in reports, for an entry of `models`: letters, digits, dots and dashes.",
        # In Python, `$` alone would also match before a final line break.
        pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$(?!\n)",
        places=("model",),
        affects=(),
    )
    reproducer: bool = setting(
        False,
        "Save the inputs and outputs of the first wrong module beside the reports.",
        Flag("Diagnosis", SCORING),
        places=(),
        affects=(),
        repeated="never",
    )
    show_requests: bool = setting(
        False,
        "Show the text of JSONL requests in the terminal, the summary, JUnit and GitHub. By "
        "default it is kept private.",
        Flag("Output", (*JUDGING, "compare")),
        places=("top",),
        affects=(),
        repeated="never",
    )
    beside_private_requests: bool = setting(
        False,
        "A run of several models sets this if any has a JSONL file, since they may share a server.",
        places=(),
        affects=(),
    )
    stress: bool = setting(
        False,
        "Put the cases to the target under load, as the `stress` command does.",
        Flag("Load", ("record",)),
        places=(),
        affects=("target",),
        repeated="never",
    )
    requests: int = setting(
        1000,
        "The number of requests in the schedule of `stress`.",
        Flag("Load", STRESSING, "N"),
        least=1,
        most=limits.SCHEDULED_REQUESTS,
        affects=("target",),
    )
    concurrency: int = setting(
        32,
        "The most requests that `stress` has under way at once.",
        Flag("Load", STRESSING, "N"),
        least=1,
        most=limits.CONCURRENCY,
        affects=("target",),
    )
    seed: int = setting(
        0,
        "The seed from which `stress` draws its schedule.",
        Flag("Load", STRESSING, "N"),
        least=0,
        affects=("target",),
    )
    # The manifest holds the file's content.
    schedule: str | None = setting(
        None,
        "Replay this schedule, such as one that a failure has saved, instead of drawing one.",
        Flag("Load", STRESSING, "FILE"),
        least=1,
        path="path",
        places=(),
        affects=(),
        repeated="never",
    )
    as_sent: bool = setting(
        False,
        "Keep the sampling fields of JSONL requests, such as temperature, and judge the sampler.",
        Flag("Cases", SELECTING),
        affects=(),
        is_listed=True,
    )

    @property
    def sources(self) -> tuple[str, ...]:
        """The files, folders and suites that hold the run's cases. `stress` adds `@serving`."""
        return (*(self.cases or (DEFAULT_SUITE,)), SERVING_SUITE) if self.stress else self.cases

    @property
    def has_private_requests(self) -> bool:
        """Whether this model, or another model of the same run, has requests from a JSONL file."""
        has_own = any(Path(name).name.lower().endswith(JSONL_SUFFIXES) for name in self.cases)
        return has_own or self.beside_private_requests

    @property
    def is_private(self) -> bool:
        """Whether public output must withhold JSONL requests, and messages that may quote them.

        Public output is the terminal, the summary, JUnit and GitHub. The answer is True if the run
        has a JSONL file and `show_requests` is off.
        """
        return self.has_private_requests and not self.show_requests

    @property
    def cache_path(self) -> Path:
        return Path(self.cache_dir or default_cache_dir())
