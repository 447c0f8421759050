"""A TCP relay in front of a cluster's server, which counts bytes and can spoil connections."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, cluster):
        self.sent, self._sockets, self._lock = 0, set(), threading.Lock()
        self.received = 0
        self._silenced, self._silences_new = set(), False
        self._listener = cluster.sandbox.call(socket.create_server, ("127.0.0.1", 0))
        self.env = {"NOMAD_ADDR": f"http://127.0.0.1:{self._listener.getsockname()[1]}"}
        # A thread is born in the network of the one that starts it.
        cluster.sandbox.call(_in_thread, self._accept)

    def break_connections(self):
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def silence_connections(self, later_ones_too=False):
        """They stay open, and what is sent on them is dropped."""
        self._silences_new = later_ones_too
        self._silenced |= self._sockets

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.break_connections()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                _in_thread(self._serve, client)

    def _serve(self, client):
        with client, socket.create_connection(("127.0.0.1", 4646)) as server:
            self._sockets |= {client, server}
            replies = _in_thread(self._copy, server, client, False)
            self._copy(client, server, True)
            replies.join()
            self._sockets -= {client, server}

    def _copy(self, source, target, is_counted):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                with self._lock:
                    self.sent += len(data) * is_counted
                    self.received += len(data) * (not is_counted)
                if not (self._silences_new or source in self._silenced):
                    target.sendall(data)
        if is_counted or source not in self._silenced:
            with suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)


def _in_thread(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread
