"""A scripted chat-completions server on loopback."""

import contextlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

QUADRATIC = "return params[0]*x**2 + params[1]*x + params[2]"


def completion(text, finish_reason="stop"):
    return {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        with server.lock:
            server.requests.append({"path": self.path, "headers": dict(self.headers), **body})
            step = next(server.script)
        with contextlib.suppress(ConnectionError):  # the client may have given up
            if callable(step):
                step = step(self)
            if step is not None:
                self.send(*(step if isinstance(step, tuple) else (200, completion(step))))

    def send(self, status, payload, headers=()):
        content = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        self.send_response(status)
        for name, value in {
            "content-type": "application/json",
            "retry-after-ms": "1",
            **dict(headers),
        }.items():
            self.send_header(name, value)
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """Plays `script`, and then repeats its last step.

    A step is a reply's text, a tuple of a status and a body, or a function of the handler that returns either.
    """

    request_queue_size = 64

    def __init__(self, *script):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script = itertools.chain(script, itertools.repeat(script[-1]))
        self.requests, self.lock, self.closing = [], threading.Lock(), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()
