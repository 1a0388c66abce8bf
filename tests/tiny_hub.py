"""A stand-in for the Hub's file server and its uploads, on the loopback address."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class TinyHub(ThreadingHTTPServer):
    """Serves `folder`/owner/name/revision/. With a `token`, every repository is gated."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.token, self.requests = Path(folder), None, []
        self.private, self.refuses_commits, self.is_read_only = {}, False, False
        self.address = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def commits(self, repository):
        """A revision that is a link is a branch, whose commit is that of the folder it leads to."""
        return [
            (hashlib.sha1(bytes(path.resolve())).hexdigest(), path) for path in (self.folder / repository).iterdir()
        ]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, unquote(urlsplit(self.path).path).strip("/").split("/")
        hub.requests.append(self.path)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        is_known = parts[0] == "api" and (name := "/".join(parts[2:4])) in hub.private
        if is_known and not parts[4:]:
            return self.answer_json({"id": name, "private": hub.private[name]})
        if is_known and parts[4:] == ["auth-check", "write"]:
            return self.answer(403 if hub.is_read_only else 200, {})
        if is_known and parts[4] == "tree":
            files = hub.folder.joinpath(*parts[2:4], "main").iterdir()
            return self.answer_json([{"type": "file", "path": file.name, "size": 1, "oid": "0"} for file in files])
        if parts[0] == "api" or not (hub.folder / (repository := "/".join(parts[:2]))).is_dir():
            return self.answer(404, {"X-Error-Code": "EntryNotFound" if parts[0] == "api" else "RepoNotFound"})
        found = [(commit, path) for commit, path in hub.commits(repository) if parts[3] in (commit, path.name)]
        if not found:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, folder = found[0]
        if not (file := folder.joinpath(*parts[4:])).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = file.read_bytes()
        self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, content)

    do_HEAD = do_GET

    def do_POST(self):
        """Make a repository, or commit to one. Every file is asked for inside the commit, as small ones really are."""
        hub, parts = self.server, urlsplit(self.path).path.strip("/").split("/")
        items = list(map(json.loads, self.rfile.read(int(self.headers["Content-Length"])).splitlines()))
        if hub.is_read_only or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self.answer(403, {})
        if parts[1:] == ["repos", "create"]:
            name = f"{items[0]['organization'] or 'me'}/{items[0]['name']}"
            hub.private.setdefault(name, items[0].get("private") or items[0].get("visibility") == "private")
            (hub.folder / name / "main").mkdir(parents=True, exist_ok=True)
            return self.answer_json({"url": f"{hub.address}/{name}"})
        if "preupload" in parts:
            kept = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer_json({"files": [{"path": file["path"], **kept} for file in items[0]["files"]]})
        if "commit" not in parts:  # the check of a model card
            return self.answer_json({})
        if hub.refuses_commits:
            return self.answer(400, {})
        for item in items[1:]:
            file, content = (
                hub.folder.joinpath(*parts[2:4], "main", item["value"]["path"]),
                item["value"].get("content"),
            )
            file.unlink() if item["key"] == "deletedFile" else file.write_bytes(base64.b64decode(content))
        self.answer_json({"commitUrl": f"{hub.address}/{'/'.join(parts[2:4])}/commit/1", "commitOid": "1"})

    def answer_json(self, value):
        self.answer(200, {"Content-Type": "application/json"}, json.dumps(value).encode())

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
