"""A backend for LangChain's Deep Agents: `create_deep_agent(backend=Backend(box))`."""

from __future__ import annotations

import os

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from pinfold import FileError, InvalidError, RemoteSandbox, Sandbox

__all__ = ["Backend"]

_ERRORS = {
    "not_found": "file_not_found",
    "permission_denied": "permission_denied",
    "read_only": "permission_denied",
    "is_a_directory": "is_directory",
}
_TIMED_OUT = 124


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise InvalidError("the path is relative")
    return path


class Backend(BaseSandbox):
    """The agent's tools work in `sandbox`, which needs python3. Its caller closes it.

    Args:
        sandbox: A local one, or a server's.
        timeout: Seconds, for a command that gives none.
    """

    def __init__(self, sandbox: Sandbox, *, timeout: int = 1800) -> None:
        self._box, self._timeout = sandbox, timeout
        own = sandbox.id if isinstance(sandbox, RemoteSandbox) else sandbox.name
        self._id = own or f"pinfold-{os.urandom(6).hex()}"

    @property
    def id(self) -> str:
        return self._id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        seconds = self._timeout if timeout is None else timeout
        # By standard input, as its file tools send commands that are too long for an argument.
        script = b"exec 2>&1; { " + os.fsencode(command) + b"\n} </dev/null"
        done = self._box.run(
            ["sh"], stdin=script if command.strip() else b"", timeout=seconds or None
        )
        if done.cause == "timeout":
            said = f"{done.stdout}\nThe command timed out after {seconds} seconds."
            return ExecuteResponse(said, _TIMED_OUT, done.truncated)
        return ExecuteResponse(done.stdout + done.stderr, done.exit_code, done.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self._box.rootfs.write(_absolute(path), content)
        except (FileError, InvalidError) as error:
            return FileUploadResponse(path, _ERRORS.get(error.code, "invalid_path"))
        return FileUploadResponse(path)

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [*map(self._download, paths)]

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, b"".join(self._box.rootfs.stream(_absolute(path))))
        except (FileError, InvalidError) as error:
            return FileDownloadResponse(path, None, _ERRORS.get(error.code, "invalid_path"))
