"""A Hugging Face Hub on loopback, for the answers that the real one cannot be asked to give."""

import hashlib
import json
import threading
from contextlib import contextmanager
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

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()

    def entry(self, name):
        data = self.files[name]
        entry = {"type": "file", "path": name, "size": len(data)}
        entry["oid"] = hashlib.sha1(data).hexdigest()
        if name.endswith((".safetensors", ".bin")):
            sha256 = hashlib.sha256(data).hexdigest()
            entry["lfs"] = {"oid": sha256, "size": len(data), "pointerSize": 130}
        return entry

    def answer(self, method, path, authorization):
        if self.failures:
            self.failures -= 1
            return 503, {}, b""
        if f"/{REPO}" not in path:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        verb, revision, name = [*path.partition(f"/{REPO}/")[2].split("/", 2), "", ""][:3]
        if revision not in ("main", self.commit):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if verb == "revision":
            info = {"id": REPO, "sha": self.commit, "cardData": {"license": "mit"}}
            return 200, {}, json.dumps(info).encode()
        if verb == "tree":
            return 200, {}, json.dumps([self.entry(name) for name in self.files]).encode()
        if self.token and authorization != f"Bearer {self.token}":
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if method == "GET":
            self.downloads.append(name)
        data = self.files[name][::-1] if name in self.damaged else self.files[name]
        return 200, {"X-Repo-Commit": self.commit, "ETag": self.entry(name)["oid"]}, data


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
            server.shutdown()
