"""A stand-in for the Hugging Face hub on the loopback interface, which serves local folders."""

import contextlib
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "c0ffee" + "0" * 34


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if "/org/" in (path := unquote(self.path.partition("?")[0])):
            self.server.seen.append((self.command, path))
        if self.server.trouble == "silent":
            return time.sleep(60)
        if self.server.trouble:
            return self._answer(self.server.trouble)
        for part, (status, headers) in self.server.refusals.items():
            if part in path:
                return self._answer(status, **headers)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(tree|revision)/\w+", path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.+)", path)
        if not (folder := self.server.models.get((listing or file or [None, None])[1])):
            return self._answer(404, **{"X-Error-Code": "RepoNotFound"})
        if listing:
            files = {str(f.relative_to(folder)): f for f in folder.rglob("*") if f.is_file()}
            tree = [
                {"type": "file", "path": n, "size": f.stat().st_size, "oid": n}
                for n, f in files.items()
            ]
            info = {"id": listing[1], "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            return self._answer(200, json.dumps(tree if listing[2] == "tree" else info).encode())
        if not (folder / file[2]).is_file():
            return self._answer(404, **{"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        content = (folder / file[2]).read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
        return self._answer(200, content, **headers)

    do_HEAD = do_GET

    def _answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(models):
    """Serve each folder under its name. `seen` lists the requests about models of `org`.

    `trouble` may be set to a status, or to `silent`. `refusals` holds a status and headers for the
    paths that contain a given text.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.models, server.seen, server.trouble = models, [], None
        server.refusals = {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
