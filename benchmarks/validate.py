"""The time and memory that `validate` takes for ever longer JSONL files."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

for count in (10_000, 100_000):
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "asked.jsonl")).open("w") as file:
            for n in range(count):
                turn = {"role": "user", "content": [{"type": "text", "text": f"What is {n} + 1?"}]}
                print(json.dumps({"custom_id": str(n), "body": {"messages": [turn]}}), file=file)
        started, command = time.monotonic(), [sys.executable, "-m", "mm_conformance", "validate"]
        process = subprocess.Popen([*command, path], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        print(f"{count:,} lines: {time.monotonic() - started:.0f} s, {usage.ru_maxrss >> 10} MB")
