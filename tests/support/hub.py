"""A model hub on loopback, with as much of the real one's API as loading a model uses."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_API_PATH = re.compile(r"/api/models/(?P<repository>\w+/\w+)(?:/(?:revision|tree)/(?P<revision>\w+))?(?P<name>.*)")
_FILE_PATH = re.compile(r"/(?P<repository>\w+/\w+)/resolve/(?P<revision>\w+)/(?P<name>.*)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # by repository, and branch or commit
        self.folders = {}  # by commit
        self.after_download = lambda name: None
        self.is_mirror = False  # which may drop the header that says what a 404 means
        self.forbidden = ()  # files' names
        self.asked = []  # every request's path

    def push(self, repository, folder, branch="main"):
        """Makes the folder the branch's latest commit, and returns that."""
        commit = hashlib.sha1(f"{repository} {folder}".encode()).hexdigest()
        self.folders[commit] = folder
        self.commits[repository, branch] = commit
        self.commits[repository, commit] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, _query = self.path.partition("?")
        self.server.asked.append(path)
        request = _API_PATH.fullmatch(path) or _FILE_PATH.fullmatch(path)
        if request is None:
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        repository = request["repository"]
        commit = self.server.commits.get((repository, request["revision"] or "main"))
        if commit is None:
            known = (repository, "main") in self.server.commits
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"})
        if request.re is _FILE_PATH:
            return self.send_file(commit, request["name"])
        if "/tree/" not in path:
            return self.send_json(commit, {"id": repository, "sha": commit})
        if request["name"]:  # it asks for a subfolder's files
            return self.send_missing(commit)
        names = [file.name for file in self.server.folders[commit].iterdir()]
        self.send_json(commit, [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names])

    do_HEAD = do_GET

    def send_file(self, commit, name):
        file = self.server.folders[commit] / name
        if not file.is_file():
            return self.send_missing(commit)
        if name in self.server.forbidden:
            return self.reply(403, b"", {})
        content = file.read_bytes()
        self.reply(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()})
        self.server.after_download(name)

    def send_json(self, commit, value):
        self.reply(200, json.dumps(value).encode(), {"X-Repo-Commit": commit})

    def send_missing(self, commit):
        headers = {} if self.server.is_mirror else {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}
        self.reply(404, b"", headers)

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
