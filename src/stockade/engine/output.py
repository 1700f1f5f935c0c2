"""What a service's main process writes. It goes to the warden in batches, and the service never waits for that."""

import binascii
import threading
from collections.abc import Callable

from stockade.engine.framing import Message

KEPT_BYTES = 256 << 10
_NOTE_BYTES = 128 << 10  # in base64 this still fits in a frame
_BATCH_S = 0.2


class Output:
    def __init__(self, service: str, announce: Callable[[Message], None]) -> None:
        self._service, self._announce = service, announce
        self._kept = bytearray()
        self._written = self._sent = 0
        self._batching = False
        self._changing, self._sending = threading.Lock(), threading.Lock()

    def follow(self, pipe: int) -> threading.Thread:
        """The thread ends, and closes the pipe, once every writer has gone."""

        def read() -> None:
            with open(pipe, "rb", buffering=0) as file:
                while payload := file.read(_NOTE_BYTES):
                    self._add(payload)

        thread = threading.Thread(target=read, daemon=True)
        thread.start()
        return thread

    def _add(self, payload: bytes) -> None:
        with self._changing:
            self._kept += payload
            del self._kept[:-KEPT_BYTES]
            self._written += len(payload)
            if self._batching:
                return
            self._batching = True
        timer = threading.Timer(_BATCH_S, self.flush)
        timer.daemon = True
        timer.start()

    def last(self, length: int) -> str:
        with self._changing:
            return self._kept[-length:].decode(errors="replace")

    def flush(self) -> None:
        """Each note says how much was passed over before it, should the service have outrun the batches."""
        with self._sending:
            with self._changing:
                unsent, self._sent, self._batching = self._written - self._sent, self._written, False
                data = self._kept[-unsent:] if unsent else b""
            for start in range(0, len(data), _NOTE_BYTES):
                text = binascii.b2a_base64(data[start : start + _NOTE_BYTES], newline=False).decode()
                self._announce({"output": self._service, "data": text, "skipped": 0 if start else unsent - len(data)})
