"""Assets by URL. Only this module's own loopback server is ever contacted."""

import hashlib
import select
import socket
import ssl
import subprocess
import threading
import time
from base64 import b64encode
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mm_conformance.cases.download import is_public
from mm_conformance.cases.kept_assets import FETCHED, downloading
from mm_conformance.cases.suite import load_selection
from mm_conformance.inputs import limits
from mm_conformance.settings.config import Config
from testbed.components import program
from tests.media.samples import picture, saved

PICTURE = saved(picture(), "PNG")
ALLOWED = {"allow_hosts": ("localhost",)}


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        redirects = {
            "/moved": "/a.png",
            "/circle": "/circle",
            "/inward": f"https://127.0.0.1:{self.server.server_port}/a.png",
            "/plain": f"http://localhost:{self.server.server_port}/a.png",
        }
        with suppress(OSError):
            if self.path in redirects:
                self.answer(302, Location=redirects[self.path])
            elif self.path == "/drip":
                self.wfile.write(b"HTTP/1.0 200 OK\r\nSlow: ")
                while True:
                    self.wfile.write(b"x")
                    time.sleep(0.02)
            elif self.path == "/endless":
                self.answer(200)
                while True:
                    self.wfile.write(bytes(1 << 16))
            elif self.path in ("/cut", "/huge"):
                length = len(PICTURE) + 1 if self.path == "/cut" else limits.ASSET_BYTES + 1
                self.answer(200, PICTURE, **{"Content-Length": length})
            elif self.path == "/login":
                self.answer(200, b"<html>Sign in</html>")
            else:
                self.answer(404 if "missing" in self.path else 200, PICTURE)

    def do_CONNECT(self):
        """As a proxy, this leads to the test's site whatever it is asked for."""
        self.server.seen.append((self.path, self.headers["Proxy-Authorization"]))
        with socket.create_connection(self.server.site) as site, suppress(OSError):
            self.answer(200)
            other = {site: self.connection, self.connection: site}
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.seen, server.url = [], f"https://localhost:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    file = tmp_path_factory.mktemp("tls") / "localhost.pem"
    command = [program("openssl"), "req", "-x509", "-newkey", "ed25519", "-nodes", "-days", "2"]
    command += ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
    key = file.with_suffix(".key")
    subprocess.run([*command, "-out", file, "-keyout", key], check=True, capture_output=True)
    return file


@pytest.fixture
def site(certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setenv("no_proxy", "*")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    with serving(context) as server:
        yield server


def ask(url, **settings):
    return {"prompt": "x", "asset": {"url": url, **settings} if settings else url}


@pytest.mark.parametrize(
    "address",
    [
        *["127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1"],
        *["169.254.1.1", "224.0.0.1", "255.255.255.255", "::1", "::", "fe80::1%eth0", "fd00::1"],
        *["fec0::1", "ff0e::1", "::ffff:10.0.0.1", "::10.0.0.1", "::ffff:0:10.0.0.1"],
        *["64:ff9b::10.0.0.1", "64:ff9b:1::1", "2002:a00:1::", "2001::1"],
    ],
)
def test_addresses_that_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:2800::1", "64:ff9b::93.184.216.34"])
def test_addresses_that_are_public(address):
    assert is_public(address)


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "127.1", "2130706433"])
def test_loopback_is_refused_however_it_is_spelt(folder, site, host):
    assert "--allow-host" in folder.refusal(ask(f"https://{host}:{site.server_port}/a.png"))
    assert site.seen == []


def test_a_redirect_is_checked_as_the_first_url_is(folder, site):
    assert "--allow-host 127.0.0.1" in folder.refusal(ask(f"{site.url}/inward"), **ALLOWED)
    assert site.seen == ["/inward"]


@pytest.mark.parametrize("path", ["/a.png", "/moved", "/café 1.png?size=2"])
def test_an_allowed_host_is_fetched(folder, site, path):
    (asset,) = folder.read(ask(site.url + path), allow_hosts=("LocalHost",)).requests[0].assets
    assert asset.sha256 == hashlib.sha256(PICTURE).hexdigest()


def test_only_a_pinned_asset_comes_from_the_cache(folder, site):
    url, sha256 = f"{site.url}/a.png", hashlib.sha256(PICTURE).hexdigest()
    counts = []
    for case in (ask(url, sha256=sha256), ask(url), ask(url), ask(url, sha256=sha256)):
        folder.read(case, **ALLOWED)
        counts.append(len(site.seen))
    assert counts == [1, 2, 3, 3]
    (kept,) = folder.path.parent.rglob(f"assets/{sha256}")
    folder.write(b"damaged", kept)
    assert folder.read(ask(url, sha256=sha256), **ALLOWED).modalities == {"image"}


def test_a_download_that_differs_from_its_pin_is_refused(folder, site):
    assert "its sha256 is" in folder.refusal(ask(f"{site.url}/a.png", sha256="0" * 64), **ALLOWED)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/missing", "the server answered 404"),
        ("/login", "an HTML page"),
        ("/cut", "cut off"),
        ("/circle", "more than 5 redirects"),
        ("/plain", "only https"),
        ("/huge", "over the limit"),
    ],
)
def test_a_bad_answer_is_named(folder, site, path, message):
    assert message in folder.refusal(ask(site.url + path), **ALLOWED)


@pytest.mark.parametrize(
    ("path", "limit", "value"),
    [("/endless", "ASSET_BYTES", 1 << 20), ("/drip", "DOWNLOAD_SECONDS", 0.3)],
)
def test_a_download_without_an_end_is_given_up(folder, site, monkeypatch, path, limit, value):
    monkeypatch.setattr(limits, limit, value)
    assert f"over the limit of {value}" in folder.refusal(ask(site.url + path), **ALLOWED)


@pytest.mark.parametrize("scheme", ["http", "ftp", "file"])
def test_only_https_is_fetched(folder, site, scheme):
    assert "only https" in folder.refusal(ask(site.url.replace("https", scheme)), **ALLOWED)


def test_an_unknown_certificate_is_refused(folder, site, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    assert "CERTIFICATE_VERIFY_FAILED" in folder.refusal(ask(f"{site.url}/a.png"), **ALLOWED)


def test_credentials_in_a_url_are_not_repeated(folder, site):
    case = folder.read(ask(f"{site.url}/a.png?token=hunter2"), **ALLOWED)
    assert "hunter2" not in repr(case)
    for url in (f"{site.url}/missing?token=hunter2", site.url.replace("//", "//me:hunter2@")):
        assert "hunter2" not in folder.refusal(ask(url), **ALLOWED)


def test_a_proxy_is_used_and_does_not_lift_the_guard(folder, site, monkeypatch):
    with serving() as proxy:
        proxy.site = site.server_address
        monkeypatch.setenv("no_proxy", "unrelated.invalid")
        monkeypatch.setenv("https_proxy", f"http://me:p%40ss@127.0.0.1:{proxy.server_port}")
        assert "--allow-host" in folder.refusal(ask(f"{site.url}/a.png"))
        assert folder.read(ask(f"{site.url}/a.png"), **ALLOWED).modalities == {"image"}
    login = f"Basic {b64encode(b'me:p@ss').decode()}"
    assert proxy.seen == [(f"localhost:{site.server_port}", login)]


def test_the_copy_that_fetch_keeps_serves_only_while_the_host_is_away(folder, site):
    file, said = folder.write(ask(f"{site.url}/a.png")), []
    config = Config((str(file),), cache_dir=str(folder.path.parent / "cache"), **ALLOWED)
    load_selection(config)
    assert not (config.cache_path / FETCHED).exists()
    with downloading(said.append, keeps=True) as downloads:
        load_selection(config)
    assert said == [f"Downloading {site.url}/a.png: size unknown"]
    (copy,) = downloads.kept

    copy.write_bytes(saved(picture().rotate(90), "PNG"))
    assert load_selection(config).notes == ()
    assert copy.read_bytes() == PICTURE

    site.shutdown()
    site.server_close()
    offline = load_selection(config)
    assert offline.cases[0].requests[0].assets[0].sha256 == hashlib.sha256(PICTURE).hexdigest()
    assert "the copies from `fetch` were used" in offline.notes[0]
    assert "run `mm-conformance fetch`" in folder.refusal(ask(f"{site.url}/b.png"), **ALLOWED)
    other = ask(f"{site.url}/a.png", sha256="0" * 64)
    assert "the download failed" in folder.refusal(other, **ALLOWED)
