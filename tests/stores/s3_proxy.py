"""Stands before the tests' S3 server, to count requests and to cause the faults that it cannot."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = ()


def error(status, code):
    return Reply(status, f"<Error><Code>{code}</Code><Message>acme</Message></Error>".encode())


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        self._body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self.operation)
        reply = self.server.answer(self)
        if reply is None:  # the connection is lost
            self.close_connection = True
            return
        self.send_response_only(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | dict(reply.headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else reply.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    @property
    def operation(self):
        if "x-amz-copy-source" in self.headers:
            return "COPY"
        return "LIST" if "list-type=2" in self.path else self.command

    def forward(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        connection.request(self.command, self.path, self._body, dict(self.headers))
        with connection.getresponse() as reply:
            headers = [each for each in reply.getheaders() if each[0] != "Transfer-Encoding"]
            body = reply.read()
        connection.close()
        return Reply(reply.status, body, tuple(headers))

    def log_message(self, *_):
        pass


class Proxy(ThreadingHTTPServer):
    """`answer` is given each request, and returns a `Reply`, such as `request.forward()`."""

    request_queue_size = 64

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.answer = _Handler.forward
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()
