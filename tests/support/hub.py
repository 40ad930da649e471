"""A loopback mock of the Hugging Face Hub that the real `huggingface_hub` client works against.

Use the `hub` fixture (hub_fixtures.py). To add a route, subclass `MockHub` and prepend `(method, pattern, handler
name)` to `routes`. A handler takes a `HubRequest` and the named groups, and returns JSON or a `HubResponse`.
"""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from unittest.mock import patch
from urllib.parse import parse_qs, unquote, urlsplit

from h3_engine.utils.hub import KNOWN_REVISIONS

USER = "owner"
WRITE_TOKEN = "hf_write"
READ_TOKEN = "hf_read"
LFS_SUFFIXES = (".safetensors", ".pt2", ".bin", ".mp4", ".png", ".jpg", ".wav")
API = r"/api/(?P<kind>model|dataset|space)s/(?P<name>[^/]+/[^/]+)"
WEB = r"/(?:(?P<kind>dataset|space)s/)?(?P<name>[^/]+/[^/]+?)"
REVISION = r"(?P<revision>[^/]+)"


@dataclass(frozen=True)
class HubRequest:
    method: str
    path: str
    query: dict[str, list[str]]
    headers: Message
    body: bytes = field(repr=False)

    @property
    def token(self):
        return self.headers.get("Authorization", "").removeprefix("Bearer ") or None

    def json(self):
        return json.loads(self.body)


class HubResponse(Exception):
    """A response other than plain JSON. Return it or raise it."""

    def __init__(self, status, body=b"", headers=None):
        self.status, self.body, self.headers = status, body, headers or {}


def make_error_response(status, message, code=None, **fields):
    headers = {"Content-Type": "application/json", "X-Error-Message": message}
    return HubResponse(
        status, json.dumps({"error": message, **fields}).encode(), headers | ({"X-Error-Code": code} if code else {})
    )


@dataclass
class Repo:
    private: bool = False
    settings: dict = field(default_factory=dict)  # the body of the request that created it
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)  # oldest first
    refs: dict[str, str] = field(default_factory=dict)  # branch or tag -> commit

    @property
    def files(self):
        return self.commits[self.refs["main"]]

    def commit(self, files, branch="main"):
        """Replace the content of `branch` with `files`, and return the commit id."""
        sha = os.urandom(20).hex()
        self.commits[sha], self.refs[branch] = dict(files), sha
        return sha

    def get_revision(self, revision):
        sha = self.refs.get(revision or "main", revision)
        if sha not in self.commits:
            raise make_error_response(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        return sha, self.commits[sha]


def is_lfs(path, size):
    return path.endswith(LFS_SUFFIXES) or size > 10_000_000


def describe_file(path, content):
    blob = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    description = {"type": "file", "path": path, "size": len(content), "oid": blob}
    return description | ({"lfs": lfs} if is_lfs(path, len(content)) else {})


def describe_tree(files):
    directories = {str(parent) for path in files for parent in PurePosixPath(path).parents[:-1]}
    directory_entries = [
        {"type": "directory", "path": directory, "size": 0, "oid": "0" * 40} for directory in sorted(directories)
    ]
    return directory_entries + [describe_file(path, content) for path, content in sorted(files.items())]


class MockHub:
    routes = (
        ("GET", r"/api/whoami-v2", "handle_whoami"),
        ("POST", r"/api/repos/create", "handle_create"),
        ("POST", r"/api/validate-yaml", "handle_validate_card"),
        ("GET", rf"{API}(?:/revision/{REVISION})?", "handle_info"),
        ("GET", rf"{API}/auth-check(?P<write>/write)?", "handle_auth_check"),
        ("GET", rf"{API}/tree/{REVISION}(?:/(?P<directory>.*))?", "handle_tree"),
        ("POST", rf"{API}/paths-info/{REVISION}", "handle_paths_info"),
        ("POST", rf"{API}/preupload/{REVISION}", "handle_preupload"),
        ("POST", rf"{API}/commit/{REVISION}", "handle_commit"),
        ("POST", rf"{WEB}\.git/info/lfs/objects/batch", "handle_lfs_batch"),
        ("PUT", r"/lfs/(?P<oid>[0-9a-f]{64})", "handle_lfs_put"),
        ("GET", rf"{WEB}/resolve/{REVISION}/(?P<path>.+)", "handle_resolve"),
    )

    def __init__(self):
        self.repos = {}  # (kind, "owner/name") -> Repo
        self.tokens = {WRITE_TOKEN: (USER, "write"), READ_TOKEN: (USER, "read")}  # token -> (user, permission)
        self.requests = []  # every HubRequest, in order
        self.lfs = {}

    def __enter__(self):
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), HubHttpHandler)
        self.server.hub = self
        self.endpoint = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.server.shutdown()
        self.server.server_close()

    def add_repo(self, name, files, kind="model", private=False):
        """Create a repo. `files` is a directory, or a mapping from path to bytes."""
        if isinstance(files, Path):
            files = {p.relative_to(files).as_posix(): p.read_bytes() for p in files.rglob("*") if p.is_file()}
        repo = self.repos[kind, name] = Repo(private)
        commit = repo.commit(files)
        if name in KNOWN_REVISIONS:
            repo.refs[KNOWN_REVISIONS[name]] = commit
        return repo

    def get_downloaded_paths(self):
        """Return the repo-relative path of each file that was downloaded."""
        paths = [request.path for request in self.requests if request.method == "GET" and "/resolve/" in request.path]
        return [unquote(path.split("/resolve/")[1].split("/", 1)[1]) for path in paths]

    def get_environment(self, home, token=None):
        """Return the variables that point a new process at this Hub, with its cache under `home`."""
        return {
            "HF_ENDPOINT": self.endpoint,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_TOKEN": token or "",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "60",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    @contextmanager
    def connect(self, home, token=None):
        """Point this process and its children at this Hub. `huggingface_hub` reads its variables only at import."""
        from huggingface_hub import constants, hf_api

        settings = {
            "ENDPOINT": self.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 60,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        with ExitStack() as stack:
            stack.enter_context(patch("h3_engine.utils.hub.RETRY_DELAYS_SECONDS", (0, 0, 0)))
            stack.enter_context(patch.dict(os.environ, self.get_environment(home, token)))
            stack.enter_context(patch.multiple(constants, **settings))
            stack.enter_context(patch.object(hf_api.api, "endpoint", self.endpoint))
            yield self

    def handle_request(self, request):
        self.requests.append(request)
        for method, pattern, handler in self.routes:
            if method == request.method.replace("HEAD", "GET") and (match := re.fullmatch(pattern, request.path)):
                groups = {name: value and unquote(value) for name, value in match.groupdict().items()}
                return getattr(self, handler)(request, **groups)
        return make_error_response(404, "No such route")

    def authenticate(self, request):
        if request.token not in self.tokens:
            raise make_error_response(401, "Invalid username or password.")
        return self.tokens[request.token]

    def require_writer(self, request, name):
        if self.authenticate(request) != (name.split("/")[0], "write"):
            raise make_error_response(403, "You don't have the rights to write here")

    def get_repo(self, request, kind, name, write=False):
        """Return the repo if the caller has access. A private repo is visible only to its namespace's user."""
        repo = self.repos.get((kind or "model", name))
        user, _ = self.tokens.get(request.token, (None, None))
        if repo is None or (repo.private and user != name.split("/")[0]):
            raise make_error_response(404 if user else 401, "Repository not found", "RepoNotFound")
        if write:
            self.require_writer(request, name)
        return repo

    def get_url(self, kind, name):
        return f"{self.endpoint}/{name}" if kind == "model" else f"{self.endpoint}/{kind}s/{name}"

    def handle_whoami(self, request):
        user, permission = self.authenticate(request)
        return {"type": "user", "name": user, "orgs": [], "auth": {"accessToken": {"role": permission}}}

    def handle_create(self, request):
        body = request.json()
        kind, name = (
            body.get("type", "model"),
            f"{body['organization'] or self.authenticate(request)[0]}/{body['name']}",
        )
        self.require_writer(request, name)
        if (kind, name) in self.repos:
            return make_error_response(409, "You already created this repo", url=self.get_url(kind, name))
        self.add_repo(name, {}, kind, bool(body.get("private")) or body.get("visibility") == "private").settings = body
        return {"url": self.get_url(kind, name)}

    def handle_validate_card(self, request):
        return {"errors": [], "warnings": []}

    def handle_info(self, request, kind, name, revision):
        repo = self.get_repo(request, kind, name)
        sha, files = repo.get_revision(revision)
        siblings = [{"rfilename": path, "size": len(content)} for path, content in sorted(files.items())]
        return {"id": name, "sha": sha, "private": repo.private, "siblings": siblings}

    def handle_auth_check(self, request, kind, name, write):
        self.get_repo(request, kind, name, write=bool(write))
        return {}

    def handle_tree(self, request, kind, name, revision, directory):
        _, files = self.get_repo(request, kind, name).get_revision(revision)
        prefix = f"{directory.rstrip('/')}/" if directory else ""
        children = [item for item in describe_tree(files) if item["path"].startswith(prefix)]
        if directory and not children:
            return make_error_response(404, "No such directory", "EntryNotFound")
        recursive = request.query.get("recursive", [""])[0].lower() in ("true", "1")
        return [item for item in children if recursive or "/" not in item["path"].removeprefix(prefix)]

    def handle_paths_info(self, request, kind, name, revision):
        _, files = self.get_repo(request, kind, name).get_revision(revision)
        requested_paths = parse_qs(request.body.decode())["paths"]
        return [item for item in describe_tree(files) if item["path"] in requested_paths]

    def handle_preupload(self, request, kind, name, revision):
        self.get_repo(request, kind, name, write=True).get_revision(revision)
        modes = {f["path"]: "lfs" if is_lfs(f["path"], f["size"]) else "regular" for f in request.json()["files"]}
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}

    def handle_lfs_batch(self, request, kind, name):
        self.get_repo(request, kind, name, write=True)
        objects = request.json()["objects"]
        for item in objects:
            if item["oid"] not in self.lfs:
                item["actions"] = {"upload": {"href": f"{self.endpoint}/lfs/{item['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def handle_lfs_put(self, request, oid):
        if hashlib.sha256(request.body).hexdigest() != oid:
            return make_error_response(400, "The content does not match its hash")
        self.lfs[oid] = request.body
        return {}

    def handle_commit(self, request, kind, name, revision):
        repo = self.get_repo(request, kind, name, write=True)
        parent, files = repo.get_revision(revision)
        files = dict(files)
        for line in map(json.loads, request.body.splitlines()):
            action, value = line["key"], line["value"]
            if action == "header":
                if value.get("parentCommit", parent) != parent:
                    return make_error_response(412, "A commit has happened since")
            elif action == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif action == "lfsFile":
                files[value["path"]] = self.lfs[value["oid"]]
            else:
                deleted_path = value["path"].rstrip("/")
                remaining = {
                    path: data for path, data in files.items() if not f"{path}/".startswith(f"{deleted_path}/")
                }
                if len(remaining) == len(files):
                    return make_error_response(404, "A file with this name doesn't exist", "EntryNotFound")
                files = remaining
        sha = repo.commit(files, revision)
        return {"commitOid": sha, "commitUrl": f"{self.get_url(kind, name)}/commit/{sha}"}

    def handle_resolve(self, request, kind, name, revision, path):
        sha, files = self.get_repo(request, kind, name).get_revision(revision)
        if path not in files:
            missing = make_error_response(404, "Entry not found", "EntryNotFound")
            missing.headers["X-Repo-Commit"] = sha
            return missing
        content = files[path]
        description = describe_file(path, content)
        headers = {
            "X-Repo-Commit": sha,
            "ETag": f'"{description.get("lfs", description)["oid"]}"',
            "Accept-Ranges": "bytes",
        }
        if not (byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
            return HubResponse(200, content, headers)
        first, last = int(byte_range[1]), min(int(byte_range[2] or len(content)), len(content) - 1)
        if first > last:
            return HubResponse(416, headers={"Content-Range": f"bytes */{len(content)}"})
        return HubResponse(
            206, content[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(content)}"}
        )


class HubHttpHandler(BaseHTTPRequestHandler):
    def serve_request(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            response = self.server.hub.handle_request(
                HubRequest(self.command, url.path, parse_qs(url.query), self.headers, body)
            )
        except HubResponse as error_response:
            response = error_response
        if not isinstance(response, HubResponse):
            response = HubResponse(200, json.dumps(response).encode(), {"Content-Type": "application/json"})
        self.send_response(response.status)
        for name, value in {"Content-Length": len(response.body), **response.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response.body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve_request

    def log_message(self, *args):
        pass
