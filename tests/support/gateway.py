"""Stands in front of the mock cluster and adds what that lacks: TLS, SASL, finding an offset by time, and gaps."""

import base64
import hashlib
import hmac
import io
import re
import socket
import ssl
import struct
import subprocess
import threading
from collections import Counter
from socketserver import StreamRequestHandler, ThreadingTCPServer

from .servers import require

FETCH, LIST_OFFSETS, JOIN, HEARTBEAT, LEAVE, HANDSHAKE, VERSIONS, AUTHENTICATE = 1, 2, 11, 12, 13, 17, 18, 36
METADATA = 3
# The last versions that know a topic only by its name.
WITHOUT_TOPIC_IDS = {METADATA: (0, 9), FETCH: (0, 11)}
OWN_VERSIONS = {LIST_OFFSETS: (0, 2), HANDSHAKE: (0, 1), AUTHENTICATE: (0, 0)}
UNSUPPORTED_MECHANISM, AUTHENTICATION_FAILED = 33, 58


class Gateway(ThreadingTCPServer):
    """`sasl` is a mechanism's name and its exchange. `served` counts how often each `id` was fetched.

    `compacted` has the `id`s whose batches are left out, for `versions=WITHOUT_TOPIC_IDS`.
    """

    daemon_threads = True

    def __init__(self, cluster, tls=None, sasl=None, versions=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cluster, self.tls, self.sasl = cluster, tls, sasl
        self.versions, self.compacted = OWN_VERSIONS | (versions or {}), set()
        self.calls, self.served = Counter(), Counter()
        cluster.advertise(self.server_address[1])
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, request, address):
        """Clients are killed and refused on purpose."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def take(stream, layout):
    return struct.unpack(layout, stream.read(struct.calcsize(layout)))


def sized(data, layout=">i"):
    return struct.pack(layout, len(data)) + data


def take_sized(stream, layout=">i"):
    return stream.read(max(0, *take(stream, layout)))


class Handler(StreamRequestHandler):
    disable_nagle_algorithm = True

    def setup(self):
        if self.server.tls:
            self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        super().setup()

    def handle(self):
        self.is_admitted = not self.server.sasl
        own = {VERSIONS: self.versions, HANDSHAKE: self.handshake, AUTHENTICATE: self.authenticate}
        with socket.create_connection(("127.0.0.1", self.server.cluster.port)) as self.upstream:
            self.replies = self.upstream.makefile("rb")
            while request := take_sized(self.rfile):
                body = io.BytesIO(request)
                kind, _, correlation = take(body, ">hh4s")
                take_sized(body, ">h")
                self.server.calls[kind] += 1
                if kind not in own and not self.is_admitted:
                    return
                reply = own[kind](body) if kind in own else self.relay(request)
                if kind == LIST_OFFSETS:
                    reply = self.with_times(body, bytearray(reply))
                if kind == FETCH:
                    reply = self.compact(reply)
                    self.server.served.update(map(int, re.findall(rb'"id": (\d+)', reply)))
                self.wfile.write(sized(correlation + reply))

    def relay(self, request):
        self.upstream.sendall(sized(request))
        return take_sized(self.replies)[4:]

    def versions(self, _):
        listed = self.relay(struct.pack(">hhih", VERSIONS, 0, 0, 0))[6:]
        spans = {kind: span for kind, *span in struct.iter_unpack(">hhh", listed)} | self.server.versions
        entries = b"".join(struct.pack(">hhhx", kind, *span) for kind, span in sorted(spans.items()))
        return struct.pack(">hB", 0, len(spans) + 1) + entries + bytes(5)

    def handshake(self, body):
        name, exchange = self.server.sasl
        self.exchange = exchange()
        next(self.exchange)
        error = 0 if take_sized(body, ">h") == name.encode() else UNSUPPORTED_MECHANISM
        return struct.pack(">hi", error, 1) + sized(name.encode(), ">h")

    def authenticate(self, body):
        """An exchange yields its challenges, and returns its last words, or None to refuse."""
        try:
            answer = self.exchange.send(take_sized(body).decode())
        except StopIteration as end:
            answer, self.is_admitted = end.value, end.value is not None
        if answer is None:
            return struct.pack(">h", AUTHENTICATION_FAILED) + sized(b"Authentication failed", ">h") + sized(b"")
        return struct.pack(">hh", 0, -1) + sized(answer.encode())

    def compact(self, reply):
        """Empties a batch as the log cleaner does, in a reply for one partition that holds one batch."""
        if not any(b'"id": %d}' % id in reply for id in self.server.compacted):
            return reply
        body = io.BytesIO(reply)
        body.seek(14)
        take_sized(body, ">h")
        assert take(body, ">i30xii")[0] == 1
        start, batch = body.tell(), take_sized(body)
        return reply[:start] + sized(batch[:8] + sized(batch[12:57] + bytes(4)))

    def with_times(self, body, reply):
        at = 8
        for _ in range(take(body, ">5xi")[0]):
            topic = take_sized(body, ">h")
            at += len(topic) + 6
            for _ in range(take(body, ">i")[0]):
                partition, wanted = take(body, ">iq")
                if wanted >= 0:
                    held = self.server.cluster.times[topic.decode(), partition]
                    offset, time = next((entry for entry in held if entry[1] >= wanted), (-1, -1))
                    struct.pack_into(">ihqq", reply, at, partition, 0, time, offset)
                at += 22
        return reply


def certify(folder, name):
    """A self-signed certificate for 127.0.0.1, and its key."""
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = [require("openssl", "Kafka TLS", "OpenSSL"), "req", "-x509", "-nodes", "-subj", f"/CN={name}"]
    command += ["-newkey", "rsa:2048", "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


def tls(certificate, key, client=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    if client:
        context.load_verify_locations(client)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def plain(user, password):
    return "" if (yield).split("\0")[1:] == [user, password] else None


def scram(digest, user, password):
    """RFC 5802."""
    first = (yield).removeprefix("n,,")
    fields = dict(part.split("=", 1) for part in first.split(","))
    challenge = f"r={fields['r']}broker,s={base64.b64encode(b'salt').decode()},i=4096"
    final, proof = (yield challenge).split(",p=")
    salted = hashlib.pbkdf2_hmac(digest, password.encode(), b"salt", 4096)
    client_key, server_key = (hmac.digest(salted, label, digest) for label in (b"Client Key", b"Server Key"))
    said = f"{first},{challenge},{final}".encode()
    signature = hmac.digest(hashlib.new(digest, client_key).digest(), said, digest)
    if fields["n"] != user or base64.b64decode(proof) != bytes(map(int.__xor__, client_key, signature)):
        return None
    return "v=" + base64.b64encode(hmac.digest(server_key, said, digest)).decode()


def bearer(tokens):
    """Admits any token, and keeps it."""
    tokens.append(re.search("auth=Bearer ([^\x01]+)", (yield))[1])
    return ""
