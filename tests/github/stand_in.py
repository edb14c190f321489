"""A stand-in for GitHub on loopback. Requests and replies must match GitHub's description."""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from tests.github import description

TOKEN = "stand-in-token-0123456789"
REPOSITORY = "octo/engine"
PULL = 7
BOT = {"login": "github-actions[bot]", "type": "Bot"}
# As on Enterprise Server.
_PREFIX = "/api/v3"


class Refusal(Exception):
    def __init__(self, status, message, headers=None):
        self.reply = status, {"message": message}, headers or {}


class GitHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}{_PREFIX}"
        self.user = BOT
        self.writable = {"issues", "checks", "statuses"}
        self.head = {"sha": "a" * 40, "repo": {"full_name": REPOSITORY}, "label": "octo:topic"}
        self.comments, self.checks, self.statuses = [], [], []
        # The operations that were asked for, and the requests that broke the description.
        self.asked, self.violations = [], []
        # Called with each operation's id before it is served. It may raise a Refusal.
        self.before = lambda operation: None
        self._ids = itertools.count(100)
        self._lock = threading.Lock()

    def answer(self, method, target, headers, body):
        address = urlsplit(target)
        query = dict(parse_qsl(address.query))
        assert address.path.startswith(_PREFIX)
        operation, parts = description.find_operation(method, address.path.removeprefix(_PREFIX))
        description.validate_request(operation, query, body)
        name, links = operation["operationId"], {}
        self.asked.append(name)
        try:
            self.before(name)
            if headers["Authorization"] != f"Bearer {TOKEN}":
                raise Refusal(401, "Bad credentials")
            assert not parts or "/".join(parts[:2]) == REPOSITORY
            with self._lock:
                serve = getattr(self, name.replace("/", "_").replace("-", "_"))
                status, reply = serve(*parts[2:], body=body, query=query)
            if isinstance(reply, list):
                size, page = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
                if len(reply) > size * page:
                    following = urlencode({**query, "page": page + 1})
                    origin = self.url.removesuffix(_PREFIX)
                    links = {"Link": f'<{origin}{address.path}?{following}>; rel="next"'}
                reply = reply[size * (page - 1) : size * page]
                if name == "checks/list-for-ref":
                    reply = {"check_runs": reply}
        except Refusal as refusal:
            status, reply, links = refusal.reply
        if schema := description.reply_schema(operation, status):
            reply = description.filled(schema, reply)
            description.validate(reply, schema)
        return status, reply, links

    def add_comment(self, text, user):
        self.comments.append({"id": next(self._ids), "body": text, "user": user})
        return self.comments[-1]

    def _write(self, scope):
        if scope not in self.writable:
            raise Refusal(403, "Resource not accessible by integration")

    def _comment(self, number):
        for comment in self.comments:
            if comment["id"] == int(number):
                return comment
        raise Refusal(404, "Not Found")

    def users_get_authenticated(self, **_):
        if self.user is BOT:
            raise Refusal(403, "Resource not accessible by integration")
        return 200, self.user

    def pulls_get(self, number, **_):
        return 200, {"number": int(number), "head": self.head}

    def pulls_list(self, query, **_):
        return 200, [{"number": PULL, "head": self.head}] * (query["head"] == self.head["label"])

    def issues_list_comments(self, number, **_):
        assert int(number) == PULL
        return 200, [dict(comment) for comment in self.comments]

    def issues_create_comment(self, number, body, **_):
        self._write("issues")
        assert int(number) == PULL and len(body["body"]) <= 65536
        return 201, self.add_comment(body["body"], self.user)

    def issues_update_comment(self, number, body, **_):
        self._write("issues")
        assert len(body["body"]) <= 65536
        self._comment(number).update(body)
        return 200, self._comment(number)

    def issues_delete_comment(self, number, **_):
        self._write("issues")
        self.comments.remove(self._comment(number))
        return 204, None

    def checks_list_for_ref(self, sha, **_):
        return 200, [check for check in reversed(self.checks) if check["head_sha"] == sha]

    def checks_create(self, body, **_):
        self._write("checks")
        self.checks.append({**body, "id": next(self._ids), "annotations": []})
        return 201, self.checks_update(self.checks[-1]["id"], body=body)[1]

    def checks_update(self, number, body, **_):
        check = next(check for check in self.checks if check["id"] == int(number))
        output = check["output"] = body["output"]
        assert all(len(output[part].encode()) <= 65535 for part in ("summary", "text"))
        assert all(len(note["title"]) <= 255 for note in output["annotations"])
        check["annotations"] += output["annotations"]
        return 200, check

    def repos_list_commit_statuses_for_ref(self, sha, **_):
        return 200, [status for status in reversed(self.statuses) if status["sha"] == sha]

    def repos_create_commit_status(self, sha, body, **_):
        self._write("statuses")
        assert len(body["description"]) <= 140
        self.statuses.append({**body, "sha": sha})
        return 201, body


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            body = json.loads(sent) if sent else None
            status, reply, headers = self.server.answer(self.command, self.path, self.headers, body)
        except Exception as error:
            self.server.violations.append(f"{self.command} {self.path}: {error!r:.500}")
            status, reply, headers = 422, {"message": "Validation Failed"}, {}
        content = b"" if reply is None else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PATCH = do_DELETE = _serve

    def log_message(self, *_):
        """Keeps requests out of the tests' output."""
