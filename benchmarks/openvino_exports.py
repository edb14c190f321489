"""Exports a model as OpenVINO's users do."""

import subprocess
from pathlib import Path

_TASKS = {"whisper": "automatic-speech-recognition-with-past", "VLM": "image-text-to-text"}


def export(python: str, model: str, folder: Path) -> Path:
    task = next((_TASKS[sign] for sign in _TASKS if sign in model), "text-generation-with-past")
    command = [str(Path(python).with_name("optimum-cli")), "export", "openvino", "--model", model]
    command += ["--task", task, "--weight-format", "fp32", "--disable-convert-tokenizer"]
    subprocess.run([*command, str(folder)], check=True)
    return folder
