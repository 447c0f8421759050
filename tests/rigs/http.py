"""Plain HTTP requests, with nothing followed or added."""

import http.client
import json
from dataclasses import dataclass
from urllib.parse import urlsplit


@dataclass
class Reply:
    status: int
    text: str
    headers: object

    @property
    def json(self):
        assert self.status < 300, self.text
        return json.loads(self.text)


def request(method, url, body=None, headers=None, tls=None):
    parts = urlsplit(url)
    if tls:
        connection = http.client.HTTPSConnection(parts.netloc, timeout=30, context=tls)
    else:
        connection = http.client.HTTPConnection(parts.netloc, timeout=30)
    try:
        data = body if body is None or isinstance(body, str) else json.dumps(body)
        connection.request(method, url.partition(parts.netloc)[2], data, headers or {})
        reply = connection.getresponse()
        return Reply(reply.status, reply.read().decode(), reply.headers)
    finally:
        connection.close()
