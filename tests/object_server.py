"""moto's S3 server on loopback, behind injected faults: python object_server.py FOLDER PORT_FILE.

The bucket `data` starts with the files of FOLDER, and lists them five at a time. Under `/web/` they are served by a
server that knows no ranges. Every third request fails or is cut short. A request for `/replace/KEY/OTHER` gives KEY
the bytes of OTHER, and one for `/counts` gives the counts so far. The server ends after five minutes.
"""

import json
import logging
import os
import sys
import threading
from collections import Counter
from pathlib import Path

os.environ.update(MOTO_S3_DEFAULT_MAX_KEYS="5", AWS_EC2_METADATA_DISABLED="true")

from moto.server import create_backend_app
from werkzeug.serving import make_server

folder, port_file = map(Path, sys.argv[1:])
s3, counts, lock = create_backend_app("s3"), Counter(), threading.Lock()


def put(key, content):
    assert s3.test_client().put(f"/data{key}", data=content, headers={"x-amz-acl": "public-read"}).status_code == 200


def faulty(environ, start_response):
    _, route, *rest = environ["PATH_INFO"].split("/")
    if route in ("replace", "counts", "web"):
        if route == "replace":
            put(f"/{rest[0]}", (folder / rest[1]).read_bytes())
        body = folder.joinpath(*rest).read_bytes() if route == "web" else json.dumps(counts).encode()
        start_response("200 OK", [("Content-Length", str(len(body)))])
        return [body]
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
server.serve_forever()
