"""A checkpoint on the hub is refused from its tensors' headers, before its weights are fetched."""

import hashlib
import http.server
import os
import re
import threading

import pytest

from mm_conformance.engines.ports import LOOPBACK
from testbed.quantised.checkpoints import changed, write_cases
from tests.real.running import start

pytestmark = pytest.mark.real


def hub_of(folder, whole_files):
    """A hub with one model, which notes each file that it has sent whole."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = re.sub(r".*/resolve/[^/]+/", "", self.path)
            is_there = "/resolve/" in self.path and (folder / name).is_file()
            content = (folder / name).read_bytes() if is_there else b"[]"
            part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            self.send_response(206 if part else 200 if is_there or "/tree/" in self.path else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha1(name.encode()).hexdigest())
            if not is_there:
                self.send_header("X-Error-Code", "EntryNotFound")
            content = content[int(part[1]) : int(part[2]) + 1] if part else content
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                whole_files.extend([] if part else [name])
                self.wfile.write(content)

        do_HEAD = do_GET

    return http.server.ThreadingHTTPServer((LOOPBACK, 0), Handler)


def test_a_layout_that_cannot_be_read_costs_no_download(stored, tmp_path):
    def unknown(tensors):
        return {name.replace("weight_scale", "weight_factor"): t for name, t in tensors.items()}

    folder, sent = changed(stored["ct-fp8"], tmp_path / "model", unknown), []
    cases = write_cases(tmp_path / "cases", 4)
    with hub_of(folder, sent) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        variables = {
            "HF_ENDPOINT": f"http://{LOOPBACK}:{hub.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
        }
        command = (
            "mm-conformance",
            "run",
            cases,
            "--model=vendor/model",
            f"--out={tmp_path / 'out'}",
        )
        outcome = start(command, tmp_path / "out", env=os.environ | variables)
        hub.shutdown()
    assert outcome.code == 2, outcome.output
    assert "dequantised copy" in outcome.output
    assert "config.json" in sent
    assert "model.safetensors" not in sent
