"""Records what a client sends to a server on loopback, and decodes it in every way that could hold a value."""

import base64
import re
import select
import socket
import socketserver
import threading
from contextlib import contextmanager
from urllib.parse import unquote_to_bytes


@contextmanager
def relay_to(url):
    """The URL of a relay, and every byte that has been sent through it."""
    record = bytearray()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as server:
                other = {self.request: server, server: self.request}
                while data := (end := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                    if end is self.request:
                        record.extend(data)
                    other[end].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{relay.server_address[1]}", record
        finally:
            relay.shutdown()


def decodings(wire):
    """The bytes as they are, as the text of a URL, and each word of that from base64 and from hex."""
    wire = bytes(wire)
    assert b"content-encoding" not in wire.lower()
    text = unquote_to_bytes(wire)
    views = [wire, text]
    for word in re.findall(rb"[\w+/-]{16,}", text):
        word = word.translate(bytes.maketrans(b"-_", b"+/"))
        views += [base64.b64decode(word[skip:][: (len(word) - skip) // 4 * 4]) for skip in range(4)]
    for word in re.findall(rb"[0-9a-fA-F]{16,}", text):
        views += [bytes.fromhex(word[skip:][: (len(word) - skip) // 2 * 2].decode()) for skip in range(2)]
    return views
