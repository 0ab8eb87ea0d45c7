"""A streaming reader of ustar, pax and GNU tar.

The standard library's takes a damaged header for the end of the archive, reads extended headers
of any size into memory, and keeps every member. None of that suits a stranger's layer.
"""

from __future__ import annotations

from collections.abc import Iterator

from pinfold.images import limits
from pinfold.images.streams import CHUNK, Readable
from pinfold.spec.errors import ImageError, printable

BLOCK = 512
_KINDS = {
    b"0": "file",
    b"\0": "file",
    b"7": "file",
    b"S": "file",
    b"1": "hardlink",
    b"2": "symlink",
    b"3": "device",
    b"4": "device",
    b"5": "folder",
    b"6": "fifo",
}
_XATTR = b"SCHILY.xattr."


def show(path: bytes) -> str:
    return f"'{printable(path.decode(errors='backslashreplace'), 300)}'"


def corrupt(why: str) -> ImageError:
    return ImageError(why, "layer_corrupt")


class TarEntry:
    """One member. `extents` are the (offset, length) runs of a file that the archive holds."""

    def __init__(self, header: bytes, extended: dict[bytes, bytes]) -> None:
        name = _text(header[:100])
        if header[257:263] == b"ustar\0" and header[345]:
            name = _text(header[345:500]) + b"/" + name
        self.name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or name
        self.link = extended.get(b"linkpath") or _text(header[157:257])
        flag = header[156:157]
        if flag not in _KINDS:
            raise corrupt(f"{show(self.name)} has the unknown tar type {show(flag)}")
        self.kind = _KINDS[flag]
        if self.kind == "file" and self.name.endswith(b"/"):  # How the oldest tars marked them.
            self.kind = "folder"
        self.mode = _number(header[100:108]) & 0o7777
        self.uid = int(extended.get(b"uid") or _number(header[108:116]))
        self.gid = int(extended.get(b"gid") or _number(header[116:124]))
        size = int(extended.get(b"size") or _number(header[124:136]))
        self.size = size if self.kind == "file" else 0
        self.extents = [(0, self.size)]
        self.mtime_ns = _time(extended.get(b"mtime") or b"%d" % _number(header[136:148]))
        self.xattrs = {k[len(_XATTR) :]: v for k, v in extended.items() if k.startswith(_XATTR)}
        if self.size < 0 or b"\0" in self.name + self.link:
            raise ValueError


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    if field[0] & 0x80:  # GNU's base 256.
        value = int.from_bytes(field[1:], "big")
        return value - (1 << 8 * (len(field) - 1)) if field[0] == 0xFF else value
    return int(field.strip(b" \0").partition(b"\0")[0] or b"0", 8)


def _time(text: bytes) -> int:
    seconds, _, fraction = text.partition(b".")
    return max(-(2**63), min(int(seconds + fraction[:9].ljust(9, b"0")), 2**63 - 1))


def _pax(data: bytes) -> dict[bytes, bytes]:
    records = {}
    at = 0
    while at < len(data) and data[at]:
        space = data.index(b" ", at)
        end = at + int(data[at:space])
        if end <= space or data[end - 1 : end] != b"\n":
            raise ValueError
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        records[key] = value
        at = end
    return records


def _checks_out(header: bytes) -> bool:
    stated = _number(header[148:156])
    total = sum(header) - sum(header[148:156]) + 8 * 32
    # Some old tars summed signed bytes.
    return stated == total or stated == total - 256 * sum(byte > 127 for byte in header)


class Reader:
    """Iterate for the entries; `content()` gives the data of the current one."""

    def __init__(self, stream: Readable) -> None:
        self._stream = stream
        self._left = 0
        self.offset = 0

    def __iter__(self) -> Iterator[TarEntry]:
        for _ in range(limits.MAX_ENTRIES + 1):
            try:
                entry = self._next()
            except ValueError:
                if self.offset <= BLOCK:
                    raise corrupt("it is not a tar archive") from None
                raise corrupt(f"a tar header before byte {self.offset} is damaged") from None
            if entry is None:
                return
            yield entry
        raise ImageError(f"it has more than {limits.MAX_ENTRIES:,} entries", "layer_too_large")

    def content(self, size: int) -> Iterator[bytes]:
        while size:
            chunk = self._exactly(min(size, CHUNK))
            size -= len(chunk)
            self._left -= len(chunk)
            yield chunk

    def absent(self) -> None:
        """The stream lacks the current entry's content, and goes on with its padding."""
        self.offset, self._left = self.offset + self._left, 0

    def _exactly(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.offset += size
        if len(data) < size:
            raise corrupt("its tar archive is cut short")
        return data

    def _header(self) -> bytes | None:
        for _ in self.content(self._left):
            pass
        # Some writers, umoci among them, stop without padding the last file or marking the end.
        self.offset += len(self._stream.read(-self.offset % BLOCK))
        header = self._stream.read(BLOCK)
        self.offset += len(header)
        if not header.strip(b"\0"):
            if self._stream.read(BLOCK).strip(b"\0"):  # A blanked header, not the end.
                raise ValueError
            return None
        if len(header) < BLOCK or not _checks_out(header):
            raise ValueError
        return header

    def _next(self) -> TarEntry | None:
        extended: dict[bytes, bytes] = {}
        budget = limits.MAX_TAR_HEADER
        while header := self._header():
            flag = header[156:157]
            if flag not in b"xgLKV":
                entry = TarEntry(header, extended)
                self._left = entry.size
                if flag == b"S" or any(key.startswith(b"GNU.sparse.") for key in extended):
                    self._read_holes(entry, header, extended)
                return entry
            size = _number(header[124:136])
            budget -= BLOCK + size
            if size < 0 or budget < 0:
                raise corrupt(f"an entry has over {limits.MAX_TAR_HEADER:,} bytes of headers")
            data = self._exactly(size)
            # Global headers and volume labels describe no file. Docker passes over them too.
            if flag == b"x":
                extended |= _pax(data)
            elif flag in b"LK":
                extended[b"path" if flag == b"L" else b"linkpath"] = _text(data)
        return None

    def _read_holes(self, entry: TarEntry, header: bytes, extended: dict[bytes, bytes]) -> None:
        if header[156:157] == b"S":
            entry.size = _number(header[483:495])
            numbers = self._gnu_map(header)
        elif extended.get(b"GNU.sparse.major") == b"1":
            entry.size = int(extended.get(b"GNU.sparse.realsize", b""))
            numbers = self._pax_map()
        elif b"GNU.sparse.map" in extended:
            entry.size = int(extended.get(b"GNU.sparse.size", b""))
            numbers = [int(number) for number in extended[b"GNU.sparse.map"].split(b",")]
        else:
            raise corrupt(f"{show(entry.name)} is in sparse format 0.0; pack it with a newer tar")
        entry.extents = list(zip(numbers[::2], numbers[1::2], strict=True))
        inside = all(0 <= at <= at + length <= entry.size for at, length in entry.extents)
        if not inside or entry.size < 0 or sum(numbers[1::2]) != self._left:
            raise ValueError

    def _gnu_map(self, header: bytes) -> list[int]:
        table, more = bytearray(header[386:482]), header[482]
        while more:
            block = self._exactly(BLOCK)
            table += block[:504]
            more = block[504]
            if len(table) > limits.MAX_TAR_HEADER:
                raise ValueError
        return [_number(bytes(table[at : at + 12])) for at in range(0, len(table), 12)]

    def _pax_map(self) -> list[int]:
        text = bytearray().join(self.content(BLOCK))
        wanted = 1 + 2 * int(text.partition(b"\n")[0])
        lines = text.count(b"\n")
        while lines < wanted:
            block = b"".join(self.content(BLOCK))
            text += block
            lines += block.count(b"\n")
            if len(text) > limits.MAX_TAR_HEADER:
                raise ValueError
        return [int(line) for line in text.split(b"\n")[1:wanted]]
