"""A client that knows only the protocol's description, and shares no code with Whimbrel."""

import json
import socket
import struct

from tests.server.servers import PATIENCE_SECONDS


class PlainClient:
    def __init__(self, port, framing="separator"):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=PATIENCE_SECONDS)
        self.framing = framing
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.socket.close()

    def wrap(self, content):
        return content + b"<SEP>" if self.framing == "separator" else struct.pack(">I", len(content)) + content

    def frame(self, request_id, conversation, **config):
        data = {"conversation": conversation, "generation_config": config}
        return self.wrap(json.dumps({"id": request_id, "data": data}).encode())

    def send(self, request_id, conversation, **config):
        self.socket.sendall(self.frame(request_id, conversation, **config))

    def receive(self):
        while True:
            if self.framing == "separator" and b"<SEP>" in self.unread:
                content, self.unread = self.unread.split(b"<SEP>", 1)
                return json.loads(content)
            if self.framing == "length" and len(self.unread) >= 4:
                end = 4 + struct.unpack(">I", self.unread[:4])[0]
                if len(self.unread) >= end:
                    content, self.unread = self.unread[4:end], self.unread[end:]
                    return json.loads(content)
            data = self.socket.recv(8192)
            assert data, "the server hung up"
            self.unread += data

    def collect(self, count=1):
        """Until `count` requests have ended: for each id, its text and the error of its last frame."""
        texts, ended = {}, {}
        while len(ended) < count:
            frame = self.receive()
            if frame["data"] == "<EOS>":
                ended[frame["id"]] = texts.pop(frame["id"], ""), frame.get("error")
            else:
                texts[frame["id"]] = texts.get(frame["id"], "") + frame["data"]
        return ended

    def ask(self, conversation, **config):
        self.send(7, conversation, **config)
        ((text, error),) = self.collect().values()
        assert error is None, error
        return text
