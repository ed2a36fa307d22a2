"""A small Hugging Face hub on 127.0.0.1, with a second server for large files, as the real one has."""

import hashlib
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

REPOSITORY = "org/model"


@dataclass
class Request:
    server: str  # "hub" or "storage"
    method: str
    name: str
    authorization: str | None
    range: str | None


class MockHub:
    """Serves one repository. Tests change its attributes to make it misbehave."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self.commits: dict[str, dict[str, bytes]] = {}
        self.refs: dict[str, str] = {}
        self.requests: list[Request] = []  # less the GETs that were only redirected
        self.token: str | None = None  # makes the repository gated
        self.status: int | None = None  # of every answer
        self.mirror = False  # no redirects and no error codes
        self.etag: str | None = None  # in place of the true one
        self.honours_ranges = True
        self.cut_at: list[int] = []  # offsets at which the next downloads of weights lose their connection
        self.size_error = 0  # added to the announced size of weights
        self.may_finish = threading.Event()  # weights stall half-way until it is set
        self.may_finish.set()
        self.commit = self.publish(files)
        self.servers = {role: self._serve(role) for role in ("hub", "storage")}

    def publish(self, files: dict[str, bytes], revision: str = "main") -> str:
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.refs[revision] = commit
        return commit

    def url(self, role: str = "hub") -> str:
        return f"http://127.0.0.1:{self.servers[role].server_port}"

    def downloads(self) -> list[Request]:
        """The requests that were answered with a file's contents."""
        return [request for request in self.requests if request.method == "GET"]

    def stop(self) -> None:
        self.may_finish.set()
        for server in self.servers.values():
            server.shutdown()
            server.server_close()

    def _serve(self, role: str) -> ThreadingHTTPServer:
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                status, headers, body = hub._answer(role, self)
                self.send_response(status)
                for name, value in ({"Content-Length": str(len(body))} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body[: len(body) // 2])
                    if role == "storage":
                        hub.may_finish.wait()
                    self.wfile.write(body[len(body) // 2 :])

            def do_HEAD(self) -> None:
                self.do_GET()

            def log_message(self, *_: object) -> None:
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def _answer(self, role: str, request: BaseHTTPRequestHandler) -> tuple[int, dict[str, str], bytes]:
        _, org, model, route, revision, name = (unquote(part) for part in request.path.split("?")[0].split("/", 5))
        authorization, wanted = request.headers["Authorization"], request.headers["Range"]
        if route == "cached" or self.mirror or request.command == "HEAD":
            self.requests.append(Request(role, request.command, name, authorization, wanted))
        commit = self.refs.get(revision, revision)

        def refuse(status: int, code: str, headers: dict[str, str]) -> tuple[int, dict[str, str], bytes]:
            return (404, {}, b"") if self.mirror else (status, {"X-Error-Code": code} | headers, b"refused")

        if self.status:
            return self.status, {}, b""
        if f"{org}/{model}" != REPOSITORY:
            return refuse(401, "RepoNotFound", {})
        if role == "hub" and self.token and authorization != f"Bearer {self.token}":
            return refuse(403 if authorization else 401, "GatedRepo", {})
        if commit not in self.commits:
            return refuse(404, "RevisionNotFound", {})
        if name not in self.commits[commit]:
            return refuse(404, "EntryNotFound", {"X-Repo-Commit": commit})

        data = self.commits[commit][name]
        etag = f'"{self.etag or hashlib.sha256(data).hexdigest()}"'
        if route == "resolve" and not self.mirror:
            path = f"/{REPOSITORY}/cached/{commit}/{quote(name)}"
            headers = {"X-Repo-Commit": commit, "X-Linked-Etag": etag}
            if not name.endswith(".safetensors"):
                return 307, headers | {"Location": path}, b"moved"
            size = str(len(data) + self.size_error)
            return 302, headers | {"X-Linked-Size": size, "Location": self.url("storage") + path}, b"found"

        first = int(wanted.removeprefix("bytes=").rstrip("-")) if wanted and self.honours_ranges else 0
        headers = {"Content-Length": str(len(data) - first)}
        if first:
            headers["Content-Range"] = f"bytes {first}-{len(data) - 1}/{len(data)}"
        if role == "hub":
            headers |= {"X-Repo-Commit": commit, "ETag": f"W/{etag}"}
        end = self.cut_at.pop(0) if role == "storage" and self.cut_at else len(data)
        return 206 if first else 200, headers, data[first:end]
