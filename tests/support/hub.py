"""A Hugging Face hub on loopback, with an empty cache of its own."""

import json
import re
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, hf_api


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.heads, self.downloads = {}, {}, []
        self.broken = set()  # the names of files whose download breaks off halfway

    def push(self, repo, folder, extra=None):
        """Make the folder's files and `extra` the head of `main`, and return the commit."""
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()} | (extra or {})
        commit = sha1(f"{repo} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit], self.heads[repo] = files, commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        route = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        match = re.fullmatch(route, path)
        repo, action, revision, name = match.groups() if match else [None] * 4
        commit = hub.heads.get(repo) if revision in (None, "main") else revision
        files = hub.commits.get(commit)
        if files is None or (action == "resolve" and name not in files):
            self.send_error(404)
            return
        part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if action == "resolve" and part:
            body = files[name][int(part[1]) : int(part[2]) + 1]
        elif action == "resolve":
            body = files[name]
            hub.downloads += [name] * (self.command == "GET")
        elif action == "tree":
            body = json.dumps([_entry(*file) for file in files.items()]).encode()
        else:
            body = json.dumps({"id": repo, "sha": commit}).encode()
        self.send_response(206 if part else 200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if name in hub.broken else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def _entry(name, content):
    return {"type": "file", "path": name, "size": len(content), "oid": sha1(content).hexdigest()}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)  # that of the module's own functions
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
