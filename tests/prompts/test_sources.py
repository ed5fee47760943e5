import asyncio
import base64
import io
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote_from_bytes

import pytest

from tests.prompts.factories import ONE_TILE, chat, encoded, make_builder, part, picture, user
from whimbrel.core.errors import RequestError
from whimbrel.prompts.media import data_urls, web
from whimbrel.prompts.media.sources import fingerprint, local_path, read_source
from whimbrel.prompts.settings import PromptSettings

DATA = bytes(range(256))
BASE64 = base64.b64encode(DATA).decode()
PNG = encoded(picture())


def read(source, trusted=False, **settings):
    return fingerprint(read_source(source, "image", PromptSettings(**settings), trusted))


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{BASE64}",
        f"data:image/png;charset=utf-8;name=a.png;base64,{BASE64}",
        f"data:video/webm;codecs=vp8,opus;base64,{BASE64}",
        f"data:image/jpeg;base64,data:image/png;base64,{BASE64}",
        f"data:image/png;base64,{base64.b64encode(DATA)}",
        f" DATA:;BASE64,{BASE64}\n",
        f"data:text/plain;base64,{BASE64.rstrip('=')}",
        "data:image/png;base64," + base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
        f"data:image/png;base64,{base64.urlsafe_b64encode(DATA).decode()}",
        f"data:image/png;base64,{quote_from_bytes(BASE64.encode())}",
        f"data:image/png,{quote_from_bytes(DATA)}",
    ],
    ids=lambda url: url[:24],
)
def test_every_legal_or_common_data_url_gives_its_bytes(url, monkeypatch):
    assert read(url) == fingerprint(DATA)
    for size in range(3, 9):  # a long one is read in pieces, which may end anywhere
        monkeypatch.setattr(data_urls, "_PIECE_CHARACTERS", size)
        assert read(url) == fingerprint(DATA)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("data:image/png;base64", "no comma"),
        ("data:image/png;base64,!!!!", "not valid base64"),
        ("data:image/png;base64,AAAAA", "not valid base64"),
        ("data:image/png;base64,AA==AAAA", "after its padding"),
        ("data:image/png;base64,é", "not ASCII"),
        (f"data:image/png;base64,{BASE64}", "--max-media-bytes"),
        ("ftp://localhost/a.png", "scheme ftp"),
        ("", "empty"),
        (7, "as a URL"),
        ([[0, 0], [0, 0]], "as a URL"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_source_is_refused_with_the_cause(source, cause):
    with pytest.raises(RequestError, match=cause):
        read(source, max_media_bytes=255)


@pytest.fixture
def folder(tmp_path):
    """An allowed folder, beside a private one whose name starts alike."""
    for name in ("media", "media-private"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a b.png").write_bytes(DATA)
    return tmp_path / "media"


def test_local_files_need_the_flag_or_the_offline_door(folder):
    file = folder / "a b.png"
    for source in (str(file), file.as_uri(), f"file://localhost{file}", f"file:{file}"):
        with pytest.raises(RequestError, match="--allowed-local-media-path"):
            read(source)
        assert read(source, allowed_local_media_path=folder) == read(source, trusted=True) == fingerprint(DATA)
    assert read("a b.png", allowed_local_media_path=folder) == fingerprint(DATA)
    assert read(file, trusted=True) == read(io.BytesIO(DATA), trusted=True) == fingerprint(DATA)


def test_no_path_leads_out_of_the_allowed_folder_or_tells_what_is_there(folder):
    private = folder.with_name("media-private")
    (folder / "link").symlink_to(private)
    outside = [private / "a b.png", private / "missing.png", folder / "link/a b.png", "../media-private/a b.png"]
    for source in [*outside, f"{folder.as_uri()}/%2e%2e/media-private/a%20b.png"]:
        with pytest.raises(RequestError, match="outside the folder that --allowed-local-media-path"):
            read(str(source), allowed_local_media_path=folder)


def test_only_a_plain_file_within_the_cap_is_read(folder):
    os.mkfifo(folder / "pipe")
    causes = {"pipe": "no file", ".": "no file", "a\0b": "not a valid", "a b.png": "--max-media-b"}
    for name, cause in (causes | {"./" * 20_000: "too long"}).items():
        with pytest.raises(RequestError, match=cause):
            read(name, allowed_local_media_path=folder, max_media_bytes=255)


@pytest.mark.parametrize(
    "url",
    [
        "file:///C:/My%20Files/a.png",
        "file://C:\\My Files\\a.png",
        "file:C:/My Files/a.png",
        "file:///C|/My Files/a.png",
    ],
)
def test_windows_file_urls_name_the_drive(url):
    assert local_path(url) == "C:/My Files/a.png"


def test_a_file_that_changes_is_read_anew(video_builder, tmp_path):
    digests = set()
    for seed in range(2):
        (tmp_path / "a.bmp").write_bytes(encoded(picture(seed=seed), "BMP"))
        digests |= set(chat(video_builder, user(part(str(tmp_path / "a.bmp"), detail="low"))).tensors)
    assert len(digests) == 2


class LoraTarget(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.visits.append((self.headers["Host"], self.path))
        route, _, target = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(route, 200))
        self.send_header("Location", target or self.path)
        self.send_header("Content-Type", "text/html")
        if route == "claim":
            self.send_header("Content-Length", str(10**12))
        self.end_headers()
        try:
            self.wfile.write(PNG)
            while route in ("endless", "drip") and not self.server.closing.wait(0.001):
                self.wfile.write(bytes(65536 if route == "endless" else 1))
        except OSError:
            pass

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), LoraTarget) as server:
        server.visits, server.closing, server.url = [], threading.Event(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


def fetch(url, **settings):
    return asyncio.run(web.fetch(url, PromptSettings(**settings)))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]", "a@127.0.0.1"])
def test_a_private_address_is_never_contacted_by_default(site, host):
    with pytest.raises(RequestError, match="--allow-private-media"):
        fetch(f"http://{host}:{site.server_port}/a.png")
    assert site.visits == []


def test_every_redirect_is_checked(site, monkeypatch):
    verdicts = iter([True, False])  # the first hop plays a public host
    monkeypatch.setattr(web, "is_public", lambda address: next(verdicts))
    with pytest.raises(RequestError, match="--allow-private-media"):
        fetch(f"{site.url}/to?/secret")
    assert [path for _, path in site.visits] == ["/to?/secret"]


def test_addresses_are_judged_by_what_they_lead_to():
    private = [
        "0.0.0.0",
        "10.1.2.3",
        "100.64.0.1",
        "169.254.1.1",
        "172.16.0.1",
        "192.168.0.1",
        "224.0.0.1",
        "::",
        "::1",
    ]
    private += ["fe80::1", "fc00::1", "fec0::1", "::10.1.2.3", "::ffff:10.1.2.3", "64:ff9b::10.1.2.3", "2002:a01:203::"]
    assert [address for address in private if web.is_public(address)] == []
    assert all(map(web.is_public, ["11.0.0.1", "::ffff:11.0.0.1", "64:ff9b::11.0.0.1", "2600::1"]))


def test_a_fetched_image_is_the_same_item_as_its_data_url(site, smolvlm):
    builder = make_builder(smolvlm, allow_private_media=True)
    fetched = chat(builder, user(part(f"{site.url}/to?/a.png")), mm_processor_kwargs=ONE_TILE)
    assert fetched.prompt == chat(builder, user(part(PNG)), mm_processor_kwargs=ONE_TILE).prompt
    assert site.visits[-1] == (site.url.removeprefix("http://"), "/a.png")


@pytest.mark.parametrize(
    ("path", "settings", "cause"),
    [
        ("missing", {}, "status 404"),
        ("loop", {}, "redirects more than"),
        ("to?file:///a.png", {}, "not a valid http"),
        ("claim", {}, "--max-media-bytes"),
        ("endless", {"max_media_bytes": 10**6}, "--max-media-bytes"),
        ("drip", {"media_timeout_seconds": 0.2}, "--media-timeout-seconds"),
    ],
)
def test_a_fetch_that_goes_wrong_is_refused_with_the_cause(site, path, settings, cause):
    with pytest.raises(RequestError, match=cause):
        fetch(f"{site.url}/{path}", allow_private_media=True, **settings)


@pytest.mark.parametrize(
    "url", ["http://", "http://[::1", "http://127.0.0.1:99999/", "http://127.0.0.1:x/", "http://\ud800/"]
)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(RequestError, match="URL"):
        fetch(url)
