"""`setup`: the folder that it starts from, and what it leaves there for the engine."""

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
"""Tells the harness the folder in which `setup` has run."""
SCRIPT, COPY = "setup_script.py", "checkout"


@dataclass(frozen=True)
class Prepared:
    python: str
    variables: dict[str, str | None]
    """Those that the commands have exported or unset."""
    copy: Path | None


def pack(
    file: IO[bytes],
    folder: Path,
    commands: str,
    order: dict[str, Any],
    left_out: Collection[Path] | None,
    linked: Collection[Path] = (),
) -> None:
    """Writes the archive that is to be unpacked as `folder`. `order` is for the script there.

    With `left_out` None, it has no copy of the checkout. The copy links to those `linked`.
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


def prepared() -> Prepared | None:
    if not (name := os.environ.get(SETUP_VARIABLE)):
        return None
    left, copy = json.loads(Path(name, "prepared.json").read_bytes()), Path(name, COPY)
    return Prepared(left["python"], left["variables"], copy if copy.is_dir() else None)
