"""Packs the folder in which the user's `setup` commands run, and reads what they left there."""

import json
import os
import re
import tarfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from mm_conformance.checkout.archive import add_checkout, add_file
from mm_conformance.errors import InputError

SETUP_VARIABLE = "MM_CONFORMANCE_SETUP"
"""The environment variable that tells the harness the folder in which `setup` has run."""
SCRIPT, COPY = "setup_script.py", "checkout"


@dataclass(frozen=True)
class Prepared:
    """The environment that the `setup` commands have prepared for the engine."""

    python: str
    """The path of the interpreter with which the engine is to start."""
    variables: dict[str, str | None]
    """The environment variables that `setup` exported. The value None means that it unset one."""
    copy: Path | None
    """The copy of the checkout in which `setup` ran, or None if no copy was made."""


def pack(
    file: IO[bytes],
    folder: Path,
    commands: str,
    order: dict[str, Any],
    left_out: Collection[Path] | None,
    linked: Collection[Path] = (),
) -> None:
    """Write to `file` a tar archive with all that `setup` needs, to be unpacked as `folder`.

    The archive holds the setup script, the shell `commands`, the script's settings `order`, and a
    copy of the current folder. The copy omits the paths in `left_out`, and only links to the paths
    in `linked`. If `left_out` is None, there is no copy at all.

    Wherever the commands name the current folder's path, the copy's path is put in its place.
    `file` is rewound at the end. Raise `InputError` if the current folder cannot be copied.
    """
    checkout = Path.cwd()
    # `${{ github.workspace }}` has become the real folder's path by now.
    own_path = re.compile(rf"(?<![\w./-]){re.escape(str(checkout))}(?![\w.-])")
    commands = own_path.sub(lambda _: str(folder / COPY), commands.replace("\r\n", "\n"))
    files = {
        SCRIPT: Path(__file__).with_name(SCRIPT).read_bytes(),
        "commands": os.fsencode(commands),
        "order.json": json.dumps(order).encode(),
    }
    try:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name, content in files.items():
                add_file(archive, f"{folder.name}/{name}", content)
            if left_out is not None:
                add_checkout(archive, checkout, f"{folder.name}/{COPY}", left_out, linked)
    except OSError as error:
        raise InputError(
            f"setup: the checkout cannot be copied: {error}. Mend or remove that file."
        ) from None
    file.seek(0)


def read_prepared() -> Prepared | None:
    """Return the environment that `setup` has prepared, or None if `setup` has not run."""
    if not (name := os.environ.get(SETUP_VARIABLE)):
        return None
    left, copy = json.loads(Path(name, "prepared.json").read_bytes()), Path(name, COPY)
    return Prepared(left["python"], left["variables"], copy if copy.is_dir() else None)
