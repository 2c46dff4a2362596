"""A stand-in for the Hugging Face Hub on this machine, which serves folders as repositories."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


@contextmanager
def serve(root):
    """Each root/OWNER/NAME is a repository, and NAME@BRANCH its branch. Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not root.exists():
                return  # hangs up without an answer, like a network that has failed
            status, headers, body = answer(root, unquote(urlsplit(self.path).path).split("/")[1:])
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def commit_of(branch):
    return hashlib.sha1(branch.name.encode()).hexdigest()


def answer(root, parts):
    is_api = parts[:2] == ["api", "models"]
    owner, name, action, revision, *rest = [*parts[2 * is_api :], "", "", "", ""]
    repository = root / owner / name
    if name == "gated":
        return 403, {"X-Error-Code": "GatedRepo"}, b""
    if not name or not repository.is_dir():
        return 404, {"X-Error-Code": "RepoNotFound"}, b""
    commit = COMMIT
    if revision not in ("", "main", COMMIT):
        branches = {commit_of(path): path for path in repository.parent.glob(f"{name}@*")}
        commit = revision if revision in branches else commit_of(root / f"{name}@{revision}")
        if (repository := branches.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
    target, headers = repository.joinpath(*rest), {"X-Repo-Commit": commit}
    if not target.exists():
        return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
    if not is_api:
        content = target.read_bytes()
        return 200, headers | {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, content
    files = [path for path in sorted(target.rglob("*")) if path.is_file()]
    names = [path.relative_to(repository).as_posix() for path in files]
    body = {"id": f"{owner}/{name}", "sha": commit, "siblings": [{"rfilename": n} for n in names]}
    if action == "tree":
        body = [
            {"type": "file", "path": n, "size": path.stat().st_size, "oid": COMMIT}
            for n, path in zip(names, files, strict=True)
        ]
    return 200, headers, json.dumps(body).encode()
