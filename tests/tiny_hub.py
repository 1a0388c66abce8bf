"""A stand-in for the Hub's file server, on the loopback address."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class TinyHub(ThreadingHTTPServer):
    """Serves `folder`/owner/name/revision/. With a `token`, every repository is gated."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.token, self.requests = Path(folder), None, []
        self.address = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def commits(self, repository):
        return {hashlib.sha1(bytes(path)).hexdigest(): path for path in (self.folder / repository).iterdir()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, unquote(urlsplit(self.path).path).strip("/").split("/")
        hub.requests.append(self.path)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if parts[0] == "api" or not (hub.folder / (repository := "/".join(parts[:2]))).is_dir():
            return self.answer(404, {"X-Error-Code": "EntryNotFound" if parts[0] == "api" else "RepoNotFound"})
        found = [(commit, path) for commit, path in hub.commits(repository).items() if parts[3] in (commit, path.name)]
        if not found:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        [(commit, folder)] = found
        if not (file := folder.joinpath(*parts[4:])).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = file.read_bytes()
        self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, content)

    do_HEAD = do_GET

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
