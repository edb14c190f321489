"""Makes HTTP calls to the server under test, using only the standard library."""

import contextlib
import http.client
import json
import socket
import threading
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from mm_conformance.engines.ports import LOOPBACK
from mm_conformance.protocol.engine import Refusal, SetupError

_PROBE_SECONDS = 10


class ServerError(Exception):
    """A call to the server failed.

    `status` is the HTTP status, or None if no answer came. It is 200 if the server reported
    success, but sent an error or something that is no JSON object.
    """

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses HTTP redirects, since a redirect could carry the API key to another host."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


@dataclass
class Call:
    """One HTTP call to the server, which another thread can hang up on."""

    on_accepted: Callable[[], None] = lambda: None
    """A function that is called when the server has sent the headers of a successful reply."""
    is_sent: threading.Event = field(default_factory=threading.Event)
    connection: socket.socket | None = None

    def hang_up(self) -> None:
        """Wait until the whole request has been sent, and then end the connection."""
        self.is_sent.wait()
        if self.connection:
            with contextlib.suppress(OSError):  # The server may have ended it already.
                self.connection.shutdown(socket.SHUT_RDWR)


class _Watching(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Opens HTTP and HTTPS connections, and gives a `Call` the socket once its request is sent."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call = call

    def do_open(self, http_class: Any, req: Any, **arguments: Any) -> http.client.HTTPResponse:
        call = self._call

        class Connection(http_class):  # type: ignore[misc]
            def getresponse(self) -> Any:
                call.connection = self.sock
                call.is_sent.set()
                return super().getresponse()

        return super().do_open(Connection, req, **arguments)


@dataclass(frozen=True)
class Client:
    """Calls an OpenAI-style API at `base_url`, with `key` as the bearer token if it is set."""

    base_url: str
    key: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        url = urllib.parse.urlsplit(self.base_url)
        if url.scheme not in ("http", "https") or not url.hostname or url.username:
            raise SetupError(
                "--engine-option: base_url must be an http or https address without a user name, "
                f"such as http://{LOOPBACK}:8000/v1."
            )
        if not (self.key.isascii() and self.key.isprintable()):
            raise SetupError("the API key has characters that no header can hold. Check it.")

    def models(self) -> dict[str, str]:
        """Return the `owned_by` value of each model that the server lists, by model id."""
        (listing,) = self._call("models", None, {}, _PROBE_SECONDS, Call())
        return {str(each["id"]): str(each.get("owned_by")) for each in listing.get("data") or ()}

    def page(self, name: str) -> str:
        """Return the text of a page beside the API, such as `metrics`, or "" if there is none."""
        url = f"{self.base_url.rstrip('/').removesuffix('/v1')}/{name}"
        try:
            return b"".join(self._documents(url, None, {}, _PROBE_SECONDS, Call())).decode(
                errors="replace"
            )
        except ServerError:
            return ""

    def raise_if_gone(self) -> None:
        """Raise `ServerError` if the server no longer answers at all, not even with an error."""
        try:
            self.models()
        except ServerError as error:
            if error.status is None:
                raise

    def post(
        self, path: str, body: bytes, content_type: str, call: Call
    ) -> Iterator[dict[str, Any]]:
        """POST `body` to `path` under the base URL, and yield the reply's parsed JSON objects.

        A streamed reply has one for each event, and any other reply just one. Raise `Refusal` if
        the HTTP status says that the server does not take this request, and `ServerError` for any
        other failure. Nothing is sent until the first item is asked for, and there is no time-out.
        `call` lets another thread hang up.
        """
        try:
            yield from self._call(path, body, {"Content-Type": content_type}, None, call)
        except ServerError as error:
            if error.status in (400, 404, 413, 415, 422, 501):
                raise Refusal(str(error)) from None
            raise

    def _call(
        self,
        path: str,
        body: bytes | None,
        headers: dict[str, str],
        seconds: float | None,
        call: Call,
    ) -> Iterator[dict[str, Any]]:
        url = f"{self.base_url.rstrip('/')}/{path}"
        return (
            self._parse(url, text) for text in self._documents(url, body, headers, seconds, call)
        )

    def _documents(
        self,
        url: str,
        body: bytes | None,
        headers: dict[str, str],
        seconds: float | None,
        call: Call,
    ) -> Iterator[bytes]:
        if self.key:
            headers = headers | {"Authorization": f"Bearer {self.key}"}
        is_local = urllib.parse.urlsplit(url).hostname in (LOOPBACK, "localhost", "::1")
        proxies = urllib.request.ProxyHandler({} if is_local else None)
        opener = urllib.request.build_opener(proxies, _NoRedirects, _Watching(call))
        try:
            with opener.open(urllib.request.Request(url, body, headers), timeout=seconds) as reply:
                call.on_accepted()
                yield from _events(reply)
        except urllib.error.HTTPError as error:
            said = self._quote(error.read())
            raise ServerError(f"{url} answered {error.code}: {said}", error.code) from None
        except (OSError, http.client.HTTPException) as error:
            reason = self._quote(str(getattr(error, "reason", error)).encode())
            raise ServerError(f"{url} gave no answer ({reason})") from None

    def _parse(self, url: str, text: bytes) -> dict[str, Any]:
        try:
            document = json.loads(text)
        except ValueError:
            document = None
        if not isinstance(document, dict) or document.get("error"):
            raise ServerError(f"{url} answered {self._quote(text)}", 200)
        return document

    def _quote(self, content: bytes) -> str:
        """Return the server's text as one short line for an error message, with the API key masked.

        Some servers repeat a key that they reject.
        """
        text = content.decode(errors="replace")
        return " ".join((text.replace(self.key, "***") if self.key else text).split())[:400]


def _events(reply: http.client.HTTPResponse) -> Iterator[bytes]:
    """Yield the data of each server-sent event, or the whole body if the reply is not streamed.

    The closing `[DONE]` event is left out.
    """
    if reply.headers.get_content_type() != "text/event-stream":
        yield reply.read()
        return
    for line in reply:
        if line.startswith(b"data:") and (text := line[5:].strip()) != b"[DONE]":
            yield text
