"""Reads protocol buffers by field number, for the engine, which has only the standard library."""

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_LONGEST_HEAD = 20  # a field's tag and its length


class Message:
    """Raises ValueError for what is not well formed. A field of the wrong type reads as absent."""

    __slots__ = ("_numbers", "_strings")

    def __init__(self, data: bytes, last_field: int = 64, is_cut: bool = False) -> None:
        """Fields are written in order, so reading stops at the first one past `last_field`.

        Of data that `is_cut`, the last string is kept as far as it goes.
        """
        self._numbers: dict[int, int] = {}
        self._strings: dict[int, list[bytes]] = {}
        at, end = 0, len(data) - is_cut * _LONGEST_HEAD
        while at < end:
            # Most numbers take one byte, and a call for each would cost more than all the rest.
            tag, at = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
            field, form = tag >> 3, tag & 7
            if field > last_field:
                return
            if form in (_VARINT, _BYTES):
                value, at = (data[at], at + 1) if at < end and data[at] < 0x80 else _varint(data, at)
            elif form in (_FIXED64, _FIXED32):
                value = 8 if form == _FIXED64 else 4
            else:
                raise ValueError(f"a field of unknown form {form}")
            if form == _VARINT:
                self._numbers[field] = value
            elif at + value > end and not is_cut:
                raise ValueError("a field that runs past the end")
            else:
                self._strings.setdefault(field, []).append(data[at : at + value])
                at += value

    def number(self, field: int) -> int:
        return self._numbers.get(field, 0)

    def strings(self, field: int) -> list[bytes]:
        return self._strings.get(field, [])

    def string(self, field: int) -> bytes:
        return self._strings[field][-1] if field in self._strings else b""

    def message(self, field: int) -> "Message":
        return Message(self.string(field))


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    for byte in data[at : at + 10]:
        value |= (byte & 0x7F) << shift
        at += 1
        if byte < 0x80:
            return value & (1 << 64) - 1, at
        shift += 7
    raise ValueError("a number that does not end")
