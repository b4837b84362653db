"""moto's S3 server on loopback, behind injected faults: python object_server.py FOLDER PORT_FILE.

The bucket `data` starts with the files of FOLDER, and lists them five at a time. Every third request fails or is cut
short. As under a policy for a prefix, a HEAD of a folder's name is denied. A bulk delete gets no answer. The server
ends after five minutes. It also has these routes:

    /web/NAME              a file, with no ranges; `slow/NAME` takes 33 s and has no length; `a%2Fb/NAME` needs its escape
    /replace/KEY/OTHER     gives KEY the bytes of OTHER
    /mark/KEY              puts an empty object at KEY, where `|` stands for a slash
    /away/METHOD/TEXT/N    at the Nth request with that method and TEXT in its URL, refuses connections for 30 s
    /hold/TEXT             keeps the next request with TEXT in its URL waiting until /release
    /counts                the counts so far
"""

import io
import json
import logging
import os
import sys
import threading
import time
from collections import Counter
from pathlib import Path

os.environ.update(MOTO_S3_DEFAULT_MAX_KEYS="5", AWS_EC2_METADATA_DISABLED="true")

from moto.server import create_backend_app
from werkzeug.serving import make_server

folder, port_file = map(Path, sys.argv[1:])
s3, counts, lock = create_backend_app("s3"), Counter(), threading.Lock()
outage = {"method": None}
held, released = [], threading.Event()


def put(key, content):
    assert s3.test_client().put(f"/data{key}", data=content, headers={"x-amz-acl": "public-read"}).status_code == 200


def slowly(content):
    for part in range(11):
        time.sleep(3)
        yield content[len(content) * part // 11 : len(content) * (part + 1) // 11]


def web(environ, start_response, rest):
    if rest[0] == "slow":
        start_response("200 OK", [])
        return slowly((folder / rest[-1]).read_bytes())
    is_found = len(rest) == 1 or "a%2Fb" in environ["RAW_URI"]
    body = (folder / rest[-1]).read_bytes() if is_found else b""
    start_response("200 OK" if is_found else "404 Not Found", [("Content-Length", str(len(body)))])
    return [body]


def faulty(environ, start_response):
    _, route, *rest = environ["PATH_INFO"].split("/")
    method = environ["REQUEST_METHOD"]
    if route == "web":
        return web(environ, start_response, rest)
    if route in ("replace", "mark", "away", "hold", "release", "counts"):
        if route == "replace":
            put(f"/{rest[0]}", (folder / rest[1]).read_bytes())
        elif route == "mark":
            put("/" + rest[0].replace("|", "/"), b"")
        elif route == "hold":
            held.append(rest[0])
        elif route == "release":
            released.set()
        elif route == "away":
            outage.update(method=rest[0], text=rest[1], left=int(rest[2]))
        body = json.dumps(counts).encode()
        start_response("200 OK", [("Content-Length", str(len(body)))])
        return [body]
    if method == "HEAD" and len(rest) == 1 and folder.joinpath(*rest).is_dir():
        start_response("403 Forbidden", [("Content-Length", "0")])
        return [b""]
    with lock:
        if method == outage["method"] and outage["text"] in environ["RAW_URI"]:
            outage["left"] -= 1
            if outage["left"] == 0:
                counts["outages"] += 1
                server.shutdown()
                raise ConnectionResetError
    if method == "POST" and environ["QUERY_STRING"].startswith("delete"):
        raise ConnectionResetError
    if held and held[0] in environ["RAW_URI"]:
        held.clear()
        counts["held"] += 1
        released.wait(120)
    # A client that is stopped in the middle of its request must not hold the others up.
    environ["wsgi.input"] = io.BytesIO(environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0)))
    with lock:
        counts.update(requests=1, pages="continuation-token" in environ["QUERY_STRING"], ranges="HTTP_RANGE" in environ)
        turn = counts["requests"] % 6
        if turn == 0:
            counts["errors"] += 1
            start_response("503 Slow Down", [("Content-Length", "0")])
            return [b""]
        body = b"".join(s3(environ, start_response))
        counts["bytes"] += len(body)
        if turn == 3 and "HTTP_RANGE" in environ and len(body) > 1 and b"<Error>" not in body:
            counts["cuts"] += 1
            return [body[: len(body) // 2]]
        return [body]


logging.disable(logging.INFO)
put("", b"")
for path in folder.rglob("*"):
    if path.is_file():
        put("/" + str(path.relative_to(folder)).replace("%", "%25"), path.read_bytes())
server = make_server("127.0.0.1", 0, faulty, threaded=True)
threading.Timer(300, os._exit, [0]).start()
port_file.write_text(f"{server.port}\n")
while True:
    # This closes the port as it returns.
    server.serve_forever(0.01)
    time.sleep(30)
    server = make_server("127.0.0.1", server.port, faulty, threaded=True)
