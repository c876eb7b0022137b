"""Servers on loopback that play remote ones."""

import base64
import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def webhook(messages):
    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    return Webhook


@dataclass
class ChatModel:
    """An OpenAI-compatible server. `answer` makes a text of a request's messages, or else one of these faults:

    a status, "slow", "cut" for a body that ends early, or a dictionary that stands for the choice.
    """

    answer: object
    key: str | None = None
    refusal: object = None
    """Makes a status and an error of a whole request that is refused."""
    requests: list = field(default_factory=list)
    authorizations: set = field(default_factory=set)
    busy: int = 0
    most_busy: int = 0

    @contextmanager
    def serving(self):
        model, counting = self, threading.Lock()

        class Handler(hub({})):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                with counting:
                    model.requests.append(request)
                    model.authorizations.add(given := self.headers["Authorization"])
                    model.busy += 1
                    model.most_busy = max(model.most_busy, model.busy)
                found = 401 if model.key and given != f"Bearer {model.key}" else None
                found = found or (model.refusal and model.refusal(request)) or model.answer(request["messages"])
                with counting:
                    model.busy -= 1
                with suppress(ConnectionError):
                    self.respond(found, given)

            def respond(self, found, given):
                headers = {"Content-Type": "application/json", "Retry-After-Ms": "1"}
                if isinstance(found, int):
                    error = {"error": {"message": f"It is {found} for {given}"}}
                    return self.reply(json.dumps(error).encode(), headers, found)
                if isinstance(found, tuple):
                    return self.reply(json.dumps({"error": found[1]}).encode(), headers, found[0])
                if found == "slow":
                    time.sleep(1)
                choice = found if isinstance(found, dict) else {"message": {"role": "assistant", "content": found}}
                body = json.dumps({"choices": [{"finish_reason": "stop"} | choice]}).encode()
                return self.reply(body, headers | ({"Content-Length": len(body) + 9} if found == "cut" else {}))

        with serving(Handler) as url:
            self.settings = {"url": f"{url}/v1", "model": "big"}
            yield self


def hub(repositories):
    """The read side of the Hub's API. `repositories` is {id: {branch: (files, card data)}}."""

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            route = r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
            parts = re.fullmatch(route, urlsplit(self.path).path).groups()
            name, verb, revision, inner = (part and unquote(part) for part in parts)
            if name not in repositories:
                return self.refuse("RepoNotFound")
            commits = {branch: hashlib.sha1(f"{name}{branch}".encode()).hexdigest() for branch in repositories[name]}
            branch = next((b for b, commit in commits.items() if (revision or "main") in (b, commit)), None)
            if branch is None:
                return self.refuse("RevisionNotFound")
            files, card = repositories[name][branch]
            if verb == "resolve":
                if inner not in files:
                    return self.refuse("EntryNotFound")
                return self.reply(files[inner], {"X-Repo-Commit": commits[branch], "ETag": _oid(files[inner])})
            if verb == "tree":
                return self.reply(json.dumps(_tree(files, inner, "recursive=true" in self.path.lower())).encode())
            siblings = [{"rfilename": file} for file in files]
            info = {"id": name, "sha": commits[branch], "siblings": siblings, "cardData": card}
            return self.reply(json.dumps(info).encode())

        do_HEAD = do_GET

        def refuse(self, code):
            self.reply(b"{}", {"X-Error-Code": code}, status=404)

        def reply(self, body, headers=None, status=200):
            self.send_response(status)
            for header in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(*header)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    return Hub


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)
    commits: list = field(default_factory=list)

    @property
    def head(self):
        return _oid(repr((self.commits, self.files)).encode())


@dataclass
class Account:
    """The Hub as the user `me` writes to it, with weights going through LFS."""

    token: str = "hf_writes"
    role: str = "write"
    is_down: bool = False
    ignored: tuple = ()
    models: dict = field(default_factory=dict)
    datasets: dict = field(default_factory=dict)
    objects: dict = field(default_factory=dict)

    def handler(self):
        account = self

        class Hub(hub({})):
            def do_GET(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                path = unquote(urlsplit(self.path).path)
                if self.command == "PUT":
                    account.objects[path[1:]] = self.body
                    return self.reply(b"")
                if self.headers.get("Authorization") != f"Bearer {account.token}":
                    return self.reply(b"{}", status=401)
                for pattern, route in self.routes().items():
                    if found := re.fullmatch(pattern, path):
                        answer = route(*found.groups())
                        return None if answer is None else self.reply(json.dumps(answer).encode())
                return self.refuse("EntryNotFound")

            do_HEAD = do_POST = do_PUT = do_GET

            def routes(self):
                return {
                    "/api/whoami-v2": lambda: {"name": "me", "auth": {"accessToken": {"role": account.role}}},
                    "/api/validate-yaml": dict,
                    "/api/repos/create": self.create,
                    "/api/(models|datasets)": self.listing,
                    "/api/models/([^/]+/[^/]+)": self.info,
                    "/api/models/.*/preupload/main": self.modes,
                    "/api/models/(.*)/commit/main": self.commit,
                    "/.*/info/lfs/objects/batch": self.places,
                    "/(.*)/resolve/([^/]+)/(.*)": self.file,
                }

            def create(self):
                asked = json.loads(self.body)
                name = f"{asked['organization']}/{asked['name']}"
                url = {"url": f"http://{self.headers['Host']}/{name}"}
                if name in account.models:
                    return self.reply(json.dumps(url).encode(), status=409)
                account.models[name] = Repository(asked.get("visibility") == "private")
                return url

            def listing(self, kind):
                [owner] = parse_qs(urlsplit(self.path).query)["author"]
                own = {name: each for name, each in getattr(account, kind).items() if name.startswith(f"{owner}/")}
                return [{"id": name, "private": each.private} for name, each in own.items()]

            def info(self, name):
                if not (found := account.models.get(name)):
                    return self.refuse("RepoNotFound")
                siblings = [{"rfilename": file} for file in found.files]
                return {"id": name, "private": found.private, "sha": found.head, "siblings": siblings}

            def modes(self):
                paths = [file["path"] for file in json.loads(self.body)["files"]]
                modes = ["lfs" if path.endswith((".gguf", ".safetensors")) else "regular" for path in paths]
                files = [{"path": path, "uploadMode": mode} for path, mode in zip(paths, modes, strict=True)]
                return {"files": [each | {"shouldIgnore": each["path"] in account.ignored} for each in files]}

            def places(self):
                def place(each):
                    return each | {"actions": {"upload": {"href": f"http://{self.headers['Host']}/{each['oid']}"}}}

                return {"objects": list(map(place, json.loads(self.body)["objects"]))}

            def commit(self, name):
                header, *changes = map(json.loads, self.body.splitlines())
                found = account.models[name]
                if account.is_down or header["value"].get("parentCommit", found.head) != found.head:
                    return self.reply(b"{}", status=503 if account.is_down else 412)
                for change in changes:
                    kind, value = change["key"], change["value"]
                    if kind == "deletedFile":
                        del found.files[value["path"]]
                    elif kind == "lfsFile":
                        found.files[value["path"]] = account.objects[value["oid"]]
                    else:
                        found.files[value["path"]] = base64.b64decode(value["content"])
                found.commits.append(header["value"]["summary"])
                return {"commitUrl": f"http://{self.headers['Host']}/{name}/commit/1", "commitOid": found.head}

            def file(self, name, commit, path):
                content = account.models[name].files[path]
                self.reply(content, {"X-Repo-Commit": commit, "ETag": _oid(content)})

        return Hub


def _oid(content):
    return hashlib.sha1(content).hexdigest()


def _tree(files, folder, recursive):
    entries = {file: {"type": "file", "size": len(content), "oid": _oid(content)} for file, content in files.items()}
    entries |= {file.rpartition("/")[0]: {"type": "directory", "oid": "0" * 40} for file in files if "/" in file}
    below = {path: path.removeprefix(f"{folder}/") for path in entries if not folder or path.startswith(f"{folder}/")}
    return [entries[path] | {"path": path} for path, rest in below.items() if recursive or "/" not in rest]
