"""Decides which of the host's files and folders are mounted in the container.

Every folder has the same path there as on the host, so arguments and reports need no translation.
"""

import csv
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mm_conformance.container.arguments import (
    TARGET_COMMANDS,
    flags_and_values,
    target_settings,
    value_of,
)
from mm_conformance.container.flags import DockerFlag
from mm_conformance.errors import InputError
from mm_conformance.settings.config import default_cache_dir

# Mounting the host's system folders over the image's would replace the engine under test.
_SYSTEM_FOLDERS = {
    Path("/", name)
    for name in ("", "bin", "dev", "etc", "lib", "opt", "proc", "sys", "usr", "usr/local", "var")
}
# The values of these flags are paths in the image, or no paths at all.
_NOT_HOST_PATHS = (
    "--engine-python",
    "--reference-python",
    "--only",
    "--exclude",
    "--tag",
    "--target",
    "--only-model",
    "--prompt",
)
_CERTIFICATES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT")
NAMED_FILES = Path("/mm-conformance-files")
"""The folder in the container for the files that variables such as `SSL_CERT_FILE` name."""


def absolute(path: str | Path) -> Path:
    """Return the path made absolute and without `..`, leaving its links unresolved."""
    return Path(os.path.normpath(Path(path).absolute()))


def caches(arguments: Sequence[str], environ: Mapping[str, str], preset: str) -> dict[str, Path]:
    """Return the host's cache folders to mount, by the environment variable that names each.

    They are Hugging Face's and the harness's own. vLLM's is added if the harness command
    `arguments` or `environ` calls for it, and QEFF_HOME if it is set and the device `preset` is
    `qaic`.
    """
    user_cache = environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    models = environ.get("HF_HOME") or Path(user_cache, "huggingface")
    folders = {
        "HF_HOME": models,
        "HF_HUB_CACHE": environ.get("HF_HUB_CACHE") or Path(models, "hub"),
        "MM_CONFORMANCE_CACHE_DIR": value_of(arguments, "--cache-dir") or default_cache_dir(),
    }
    if preset == "qaic" and environ.get("QEFF_HOME"):
        folders["QEFF_HOME"] = environ["QEFF_HOME"]
    engines = target_settings(arguments, "engine") if arguments[0] in TARGET_COMMANDS else ()
    if environ.get("VLLM_CACHE_ROOT") or {"vllm", "spyre"} & {*engines}:
        folders["VLLM_CACHE_ROOT"] = environ.get("VLLM_CACHE_ROOT") or Path(user_cache, "vllm")
    return {variable: absolute(Path(path).expanduser()) for variable, path in folders.items()}


def named_files(environ: Mapping[str, str]) -> Iterator[DockerFlag]:
    """Yield `docker run` flags that pass in the host's token and certificate files.

    HF_TOKEN_PATH and variables such as SSL_CERT_FILE name them. Each file is mounted read-only, and
    its variable is pointed at it. The files get a folder of their own, so that they hide none of
    the image's files.
    """
    for variable in ("HF_TOKEN_PATH", *_CERTIFICATES):
        if (source := absolute(os.path.expanduser(environ.get(variable, "")))).is_file():  # noqa: PTH111
            yield bind(source.resolve(), NAMED_FILES / variable, read_only=True)
            yield DockerFlag("--env", f"{variable}={NAMED_FILES / variable}")


def paths_outside(arguments: Sequence[str], mounted: Sequence[Path]) -> Iterator[Path]:
    """Yield the host paths that a harness command's arguments name, outside the `mounted` folders.

    Any argument that is an existing path counts, except the values of flags such as `--only` and
    `--engine-python`. A file is replaced by its folder, unless that is too wide to mount: a system
    folder, `/tmp`, the home folder or RUNNER_TEMP.
    """
    # The runner keeps credentials in RUNNER_TEMP.
    too_wide = {*_SYSTEM_FOLDERS, Path("/tmp"), Path.home(), Path(os.getenv("RUNNER_TEMP", "/"))}
    for flag, value in flags_and_values(arguments[1:]):
        path = absolute(value)
        # os.path.exists, unlike Path.exists, also copes with a long prompt or option.
        if flag in _NOT_HOST_PATHS or not os.path.exists(path):  # noqa: PTH110
            continue
        if path.is_symlink() and any(path.is_relative_to(folder) for folder in mounted):
            path = path.resolve()
        # The whole folder is mounted, since a case's assets lie beside the case file.
        if path.is_file() and path.parent not in too_wide:
            path = path.parent
        if not any(path.is_relative_to(folder) for folder in mounted):
            yield path


def bind(source: Path, target: Path, *, read_only: bool = False) -> DockerFlag:
    """Return the `--mount` flag that shows the host's `source` at `target` in the container.

    Raise `InputError` if `target` is a system folder such as `/usr`, which the mount would hide.
    """
    if target in _SYSTEM_FOLDERS:
        raise InputError(f"{target} would hide the image's own; keep your files in a folder below")
    # Unlike --volume, --mount fails where the daemon's host lacks the source.
    fields = ["type=bind", f"source={source}", f"target={target}"]
    if read_only:
        fields.append("readonly")
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(fields)
    return DockerFlag("--mount", text.getvalue())
