"""A model hub on loopback, with as much of the real one's API as loading a model uses."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.folders, self.after_download = {}, {}, lambda name: None
        self.is_mirror = False  # which may drop the header that says what a 404 means
        self.forbidden = ()  # files' names

    def push(self, repository, folder, branch="main"):
        commit = hashlib.sha1(f"{repository} {folder}".encode()).hexdigest()
        self.folders[commit] = folder
        self.commits[repository, branch] = self.commits[repository, commit] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        api = re.fullmatch(r"/api/models/(\w+/\w+)(?:/(?:revision|tree)/(\w+))?(.*)", path)
        repository, revision, name = (api or re.fullmatch(r"/(\w+/\w+)/resolve/(\w+)/(.*)|.*", path)).groups()
        if not (commit := self.server.commits.get((repository, revision or "main"))):
            known = (repository, "main") in self.server.commits
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"})
        folder, headers = self.server.folders[commit], {"X-Repo-Commit": commit}
        if api and "/tree/" not in path:
            return self.reply(200, json.dumps({"id": repository, "sha": commit}).encode(), headers)
        if api and not name:
            files = [{"type": "file", "path": one.name, "size": 1, "oid": "0"} for one in folder.iterdir()]
            return self.reply(200, json.dumps(files).encode(), headers)
        if api or not (folder / name).is_file():
            return self.reply(404, b"", {} if self.server.is_mirror else headers | {"X-Error-Code": "EntryNotFound"})
        if name in self.server.forbidden:
            return self.reply(403, b"", {})
        content = (folder / name).read_bytes()
        self.reply(200, content, headers | {"ETag": hashlib.sha1(content).hexdigest()})
        self.server.after_download(name)

    do_HEAD = do_GET

    def reply(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *args):
        pass


@contextmanager
def running_hub(monkeypatch, cache):
    """Processes that start inside the block use it, and `cache`, in place of the real ones."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(cache))
        monkeypatch.setenv("HF_HUB_CACHE", str(cache / "hub"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        yield hub
        hub.shutdown()
