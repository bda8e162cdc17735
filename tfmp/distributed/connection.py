"""A connection that carries JSON values, and arrays whose shapes both ends know."""

import json
import os
import socket
import struct
from multiprocessing import AuthenticationError, connection
from typing import Any

import numpy as np

_LONGEST_MESSAGE = 2**28


class Connection:
    def __init__(self, stream: socket.socket) -> None:
        stream.setblocking(True)
        self.socket = stream
        self._messages = connection.Connection(os.dup(stream.fileno()))

    def fileno(self) -> int:
        return self.socket.fileno()

    def set_timeout(self, seconds: float) -> None:
        """0 is none. It is the kernel's own, since multiprocessing does not go through the socket object."""
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self.socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(int(seconds * 1e6), 10**6)))

    def authenticate(self, secret: bytes, is_chief: bool) -> bool:
        """Each end proves that it has the secret, without sending it."""
        exchanges = (connection.deliver_challenge, connection.answer_challenge)
        try:
            for exchange in exchanges if is_chief else reversed(exchanges):
                exchange(self._messages, secret)
        except (AuthenticationError, AssertionError, EOFError, OSError):  # Python 3.11 asserts on a malformed one
            return False
        return True

    def send(self, value: Any) -> None:
        self._messages.send_bytes(json.dumps(value).encode())

    def receive(self) -> Any:
        try:
            return json.loads(self._messages.recv_bytes(_LONGEST_MESSAGE))
        except EOFError as error:
            raise ConnectionError("the connection closed") from error

    def send_array(self, array: np.ndarray) -> None:
        self._messages.send_bytes(array.tobytes())

    def receive_like(self, array: np.ndarray) -> np.ndarray:
        try:
            return np.frombuffer(self._messages.recv_bytes(array.nbytes), array.dtype).reshape(array.shape)
        except EOFError as error:
            raise ConnectionError("the connection closed") from error

    def close(self) -> None:
        self._messages.close()
        self.socket.close()
