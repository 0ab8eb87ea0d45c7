"""A bound on a request's line and headers, which uvicorn would gather without end from anyone."""

from __future__ import annotations

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD = 256 * 1024

_BODY = b'{"code":"TOO_LARGE","message":"the request\'s head is over %d bytes"}' % MAX_HEAD
_REFUSAL = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
    b"content-length: %d\r\nconnection: close\r\n\r\n%s" % (len(_BODY), _BODY)
)


class HeaderLimitProtocol(HttpToolsProtocol):
    """Counts whole reads that end no head and hold no body, so trailers are bounded too."""

    _gathered = 0

    def data_received(self, data: bytes) -> None:
        self._gathered += len(data)
        super().data_received(data)
        if self._gathered > MAX_HEAD:
            if self.cycle is None or self.cycle.response_complete:  # Or it would cut into that one.
                self.transport.write(_REFUSAL)
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._gathered = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._gathered = 0
        super().on_body(body)
