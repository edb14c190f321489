"""Fetches https assets, and refuses hosts at private addresses unless the user allows them."""

import hashlib
import http.client
import ipaddress
import socket
import ssl
import threading
import time
import urllib.request
from base64 import b64encode
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from mm_conformance.inputs import limits
from mm_conformance.media.formats import MediaError, reject_impostors
from mm_conformance.storage.atomic import write_atomically
from mm_conformance.version import VERSION

_MOST_REDIRECTS = 5
_SOCKET_SECONDS = 30
_IPV4_IN_LOW_BITS = (ipaddress.ip_network("64:ff9b::/96"), ipaddress.ip_network("::/96"))

_IPV6_UNICAST = ipaddress.ip_network("2000::/3")


def is_public(address: str) -> bool:
    """Return whether an IP address is on the public internet.

    An IPv6 address that wraps an IPv4 address is judged by the wrapped address.
    """
    ip = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(ip, ipaddress.IPv6Address):
        if any(ip in network for network in _IPV4_IN_LOW_BITS):
            return is_public(str(ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF)))
        if wrapped := ip.ipv4_mapped or ip.sixtofour:
            return is_public(str(wrapped))
        if ip not in _IPV6_UNICAST:
            return False
    return ip.is_global and not ip.is_multicast


class UnreachableError(MediaError):
    """A host gave no answer at all, as on a machine that is offline."""


def download(
    url: str,
    sha256: str | None,
    folder: Path,
    allowed_hosts: Collection[str],
    on_size: Callable[[int | None], None] = lambda _: None,
    patience: float = _SOCKET_SECONDS,
) -> Path:
    """Download `url` into `folder`, and return the file's path, whose name is its SHA-256.

    If `sha256` is given and the folder already holds an intact file with that hash, nothing is
    fetched. The caller must check that a new download has the expected hash. Raise `MediaError` if
    the download fails, is too large or too slow, or reaches a private address whose host is not
    among `allowed_hosts`. That is an `UnreachableError` if no connection comes about within
    `patience` seconds. `on_size` is told the file's size, if known, before the file is read.
    """
    if sha256 and (kept := folder / sha256).is_file() and _sha256(kept.read_bytes()) == sha256:
        return kept
    try:
        content = _fetch(url, allowed_hosts, on_size, patience)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise MediaError(f"the download failed ({error}). Check the URL.") from None
    return store_by_hash(content, folder)


def store_by_hash(content: bytes, folder: Path) -> Path:
    """Write media into `folder` as a file named by its SHA-256, and return the file's path.

    Raise `MediaError` if the content only poses as media, as an HTML page or LFS pointer does.
    """
    reject_impostors(content)
    path = folder / _sha256(content)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    except OSError as error:
        raise MediaError(
            f"{folder}: {error.strerror}. Make room there, or give another --cache-dir or TMPDIR."
        ) from None
    return path


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _fetch(
    url: str, allowed_hosts: Collection[str], on_size: Callable[[int | None], None], patience: float
) -> bytes:
    """Return the body at an https `url`, following up to five redirects.

    Raise `MediaError` if a host on the way has a private address and is not among `allowed_hosts`,
    or if the download is refused, too large or too slow.
    """
    deadline = time.monotonic() + limits.DOWNLOAD_SECONDS
    for _ in range(_MOST_REDIRECTS + 1):
        parts = urlsplit(url)
        try:
            connection = _connect(parts, allowed_hosts, patience)
        except OSError as error:
            raise UnreachableError(
                f"the download failed ({error}). Check the URL, or for a machine that is offline, "
                "run `mm-conformance fetch` on another."
            ) from None
        connection.sock.settimeout(_SOCKET_SECONDS)
        with closing(connection), _hanging_up_at(deadline, connection):
            resource = (parts.path or "/") + (parts.query and f"?{parts.query}")
            headers = {"User-Agent": f"mm-conformance/{VERSION}"}
            connection.request("GET", quote(resource, safe="%/?&=:+,;@"), headers=headers)
            response = connection.getresponse()
            if response.status == 200:
                on_size(response.length)
                return _read_body(response)
            location = response.getheader("Location")
            if response.status not in (301, 302, 303, 307, 308) or not location:
                raise MediaError(f"the server answered {response.status}. Check the URL.")
            url = urljoin(url, location)
    raise MediaError(f"more than {_MOST_REDIRECTS} redirects. Give the final URL.")


@contextmanager
def _hanging_up_at(deadline: float, connection: http.client.HTTPSConnection) -> Iterator[None]:
    """Cut the connection and raise `MediaError` if the block is still running at `deadline`.

    `deadline` is a value of `time.monotonic()`. A socket's own time-out would not stop a slow
    server, since it starts again with every byte.
    """

    def hang_up() -> None:
        with suppress(OSError):
            line.shutdown(socket.SHUT_RDWR)

    with socket.socket(fileno=socket.dup(connection.sock.fileno())) as line:
        timer = threading.Timer(deadline - time.monotonic(), hang_up)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            if time.monotonic() >= deadline:
                raise MediaError(
                    f"the download is over the limit of {limits.DOWNLOAD_SECONDS} seconds. "
                    "Use a smaller file."
                )


def _connect(
    parts: SplitResult, allowed_hosts: Collection[str], seconds: float
) -> http.client.HTTPSConnection:
    """Open an HTTPS connection to a URL's host, through the environment's proxy if one is set.

    Raise `MediaError` if the URL is not https or holds a login, or if the host has a private
    address and is not among `allowed_hosts`.
    """
    host, port = parts.hostname, parts.port or 443
    if parts.scheme != "https" or not host or parts.username:
        raise MediaError("only https URLs without a password are fetched. Give one, or a path.")
    proxy = None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get("https")
    allowed = host in (name.lower() for name in allowed_hosts)
    # Behind a proxy, the runner itself may be unable to look names up.
    answers = [] if allowed and proxy else socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
    addresses = [str(answer[4][0]) for answer in answers]
    if not allowed and not all(map(is_public, addresses)):
        raise MediaError(
            f"{host} is a private, loopback or link-local address. "
            f"If you trust it, pass --allow-host {host}."
        )
    context = ssl.create_default_context()
    if proxy:
        via = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        tunnel = http.client.HTTPSConnection(
            via.hostname or "", via.port or 80, timeout=seconds, context=context
        )
        login = b64encode(unquote(f"{via.username}:{via.password or ''}").encode()).decode()
        headers = {"Proxy-Authorization": f"Basic {login}"} if via.username else {}
        tunnel.set_tunnel(host, port, headers)
        tunnel.connect()
        return tunnel
    connection = http.client.HTTPSConnection(host, port, context=context)
    # Connecting by name would look the host up again, and could get an unchecked address.
    connection.sock = context.wrap_socket(
        _connect_to_any(addresses, port, seconds), server_hostname=host
    )
    return connection


def _connect_to_any(addresses: list[str], port: int, seconds: float) -> socket.socket:
    try:
        return socket.create_connection((addresses[0], port), seconds)
    except OSError:
        if len(addresses) == 1:
            raise
        return _connect_to_any(addresses[1:], port, seconds)


def _read_body(response: http.client.HTTPResponse) -> bytes:
    body = bytearray()
    while len(body) + (response.length or 0) <= limits.ASSET_BYTES:
        chunk = response.read1(1 << 20)
        if not chunk:
            if response.length:
                raise MediaError("the download was cut off. Try again.")
            return bytes(body)
        body += chunk
    raise MediaError(f"it is over the limit of {limits.ASSET_BYTES} bytes. Use a smaller file.")
