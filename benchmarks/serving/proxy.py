"""A proxy on loopback in front of a server that it starts, in which faults can be planted.

Usage: proxy.py FILE:CLASS PORT SERVER_COMMAND...

The class is a subclass of `Relay` in a file beside this one.
"""

import http.client
import http.server
import importlib
import socket
import subprocess
import sys
from collections.abc import Iterator

_LOOPBACK = "127.0.0.1"


class Relay(http.server.BaseHTTPRequestHandler):
    """Passes each request on unchanged. A fault overrides `body`, `lines` or `on_hang_up`."""

    upstream_port = 0

    def body(self, content: bytes) -> bytes:
        """Return the body to send to the server, given the client's."""
        return content

    def lines(self, reply: Iterator[bytes]) -> Iterator[bytes]:
        """Return the lines to send to the client, given those of the server's reply."""
        return reply

    def on_hang_up(self, content: bytes) -> None:
        """React to a client that has hung up on the request with this body."""

    def do_GET(self) -> None:
        self._relay(None)

    def do_POST(self) -> None:
        self._relay(self.rfile.read(int(self.headers["Content-Length"])))

    def log_message(self, *_: object) -> None:
        """Keep the access log out of the engine's log."""

    def _relay(self, content: bytes | None) -> None:
        upstream = http.client.HTTPConnection(_LOOPBACK, self.upstream_port)
        try:
            body = content and self.body(content)
            upstream.request(self.command, self.path, body, {"Content-Type": "application/json"})
            reply = upstream.getresponse()
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            for line in self.lines(iter(reply)) if content else reply:
                self.wfile.write(line)
        except OSError:
            if content:
                self.on_hang_up(content)
        finally:
            upstream.close()


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


def main() -> None:
    name, port, *command = sys.argv[1:]
    module, kind = name.split(":")
    handler = getattr(importlib.import_module(module), kind)
    with socket.create_server((_LOOPBACK, 0)) as free:
        handler.upstream_port = free.getsockname()[1]
    with subprocess.Popen([*command, "--port", str(handler.upstream_port)]):
        _Server((_LOOPBACK, int(port)), handler).serve_forever()


if __name__ == "__main__":
    main()
