"""The part of Google Cloud Storage's JSON API that pyarrow calls, in memory and on loopback.

It prints its port. `/fail?first=&last=&loses_reply=` makes those of the next requests fail, and
answers with the number of requests since it was last asked.
"""

import itertools
import json
import re
import threading
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

objects, uploads, generations = {}, {}, itertools.count(1)
faults, lock = {"calls": 0, "first": -1, "last": -1, "loses_reply": 0}, threading.Lock()


def error(status):
    return status, {"error": {"code": status, "message": f"status {status}"}}, {}


def put(name, data):
    now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    fields = {"bucket": "bucket", "name": name, "size": str(len(data)), "timeCreated": now}
    objects[name] = bytes(data), {**fields, "generation": str(next(generations))}
    return objects[name][1]


def listing(query):
    prefix, items, prefixes = query.get("prefix", ""), [], set()
    for name in sorted(name for name in objects if name.startswith(prefix)):
        folder, slash, rest = name[len(prefix) :].partition("/")
        if slash and query.get("delimiter"):
            prefixes.add(prefix + folder + slash)
            if rest or query.get("includeTrailingDelimiter") != "true":
                continue
        items.append(objects[name][1])
    return 200, {"items": items, "prefixes": sorted(prefixes)}, {}


def download(name, wanted):
    data, fields = objects[name]
    headers = {"x-goog-generation": fields["generation"]}
    if not (span := re.match(r"bytes=(\d+)-(\d*)", wanted)):
        return 200, data, headers
    first, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
    if first >= len(data):
        return error(416)
    headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
    return 206, data[first : last + 1], headers


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def serve(self):
        url = urlsplit(self.path)
        request = (
            url.path,
            dict(parse_qsl(url.query)),
            self.rfile.read(int(self.headers.get("Content-Length", 0))),
        )
        with lock:
            status, body, headers = self.answer_or_fail(*request)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def answer_or_fail(self, path, query, body):
        number = faults["calls"]
        faults["calls"] += 1
        if path == "/fail":
            faults.update({name: int(value) for name, value in query.items()}, calls=0)
            return 200, number, {}
        if not faults["first"] <= number <= faults["last"]:
            return self.answer(path, query, body)
        if faults["loses_reply"]:
            self.answer(path, query, body)
        return error(403)  # which the client does not retry

    def answer(self, path, query, body):
        if path in uploads:
            name, data = uploads[path]
            data += body
            if self.headers.get("Content-Range", "").endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"} if data else {}
            return 200, put(name, data), {}
        if path.startswith("/upload/"):
            name = query.get("name") or json.loads(re.search(rb"\{.*\}", body)[0])["name"]
            if query["uploadType"] != "resumable":
                return 200, put(name, b""), {}  # a folder's marker
            uploads[session := f"/session/{next(generations)}"] = name, bytearray()
            return 200, b"", {"Location": f"http://127.0.0.1:{self.server.server_port}{session}"}
        _, *rest = map(unquote, path.split("/")[4:])  # after /storage/v1/b
        if len(rest) < 2:
            return listing(query) if rest else (200, {"name": "bucket"}, {})
        if (name := rest[1]) not in objects:
            return error(404)
        if self.command == "DELETE":
            del objects[name]
            return 204, b"", {}
        if "rewriteTo" in rest[2:3]:
            copy = put(rest[-1], objects[name][0])
            sizes = dict.fromkeys(("totalBytesRewritten", "objectSize"), copy["size"])
            return 200, {"done": True, "resource": copy, **sizes}, {}
        if query.get("alt") == "media":
            return download(name, self.headers.get("Range", ""))
        return 200, objects[name][1], {}


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
