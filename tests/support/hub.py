"""A Hugging Face Hub on loopback, for the answers that the real one cannot be asked to give."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

REPO = "org/model"


class Hub:
    def __init__(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.token = None
        self.failures = 0
        self.damaged = set()
        self.downloads = []
        self.refusal = None  # the headers of a 429, sent until `refused_until`
        self.refused_until = 0
        self.stalls = 0
        self.xet_failures = 0
        self.closed = threading.Event()

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()

    def entry(self, name, masked=False):
        data = self.files[name]
        entry = {"type": "file", "path": name, "size": len(data)}
        entry["oid"] = hashlib.sha1(data).hexdigest()
        if name.endswith((".safetensors", ".bin")):
            sha256 = "*" * 64 if masked else hashlib.sha256(data).hexdigest()
            entry["lfs"] = {"oid": sha256, "size": len(data), "pointerSize": 130}
        return entry

    def answer(self, method, path, authorization):
        if self.failures:
            self.failures -= 1
            return 503, {}, b""
        if time.time() < self.refused_until:
            return 429, self.refusal, b""
        if path.startswith("/xet/"):
            token = {"X-Xet-Cas-Url": f"{self.url}/xet", "X-Xet-Access-Token": "t"}
            token["X-Xet-Token-Expiration"] = int(time.time()) + 3600
            return (200, token, b"") if path == "/xet/token" else (400, {}, b"")
        if f"/{REPO}" not in path:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        verb, revision, name = [*path.partition(f"/{REPO}/")[2].split("/", 2), "", ""][:3]
        if revision not in ("main", self.commit):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if verb == "revision":
            info = {"id": REPO, "sha": self.commit, "cardData": {"license": "mit"}}
            return 200, {}, json.dumps(info).encode()
        barred = self.token and authorization != f"Bearer {self.token}"
        if verb == "tree":
            if self.stalls:
                self.stalls -= 1
                self.closed.wait(20)
            first, *rest = (self.entry(each, masked=barred) for each in self.files)
            if name == "more":
                return 200, {}, json.dumps(rest).encode()
            return (
                200,
                {"Link": f'<{self.url}{path}/more>; rel="next"'},
                json.dumps([first]).encode(),
            )
        if barred:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if method == "GET":
            self.downloads.append(name)
        data = self.files[name][::-1] if name in self.damaged else self.files[name]
        headers = {"X-Repo-Commit": self.commit, "ETag": self.entry(name)["oid"]}
        if self.xet_failures and "lfs" in self.entry(name):
            self.xet_failures -= 1
            headers |= {"X-Xet-Hash": "a" * 64, "X-Xet-Refresh-Route": f"{self.url}/xet/token"}
        return 200, headers, data


@contextmanager
def hub_server(folder):
    hub = Hub(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlparse(self.path).path)
            status, headers, body = hub.answer(self.command, path, self.headers["Authorization"])
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):  # a client gives up on a stalled answer
                self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield hub
        finally:
            hub.closed.set()
            server.shutdown()
