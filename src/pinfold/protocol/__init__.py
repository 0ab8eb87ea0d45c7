"""The frames that the host and execd exchange. No I/O. See docs/internals/protocol.md."""

# Raise it when a host can no longer use the execd, or the scripts in `share`, of the release
# before. A server takes running sandboxes over only from a release with the same number.
VERSION = 1
STAGED_PATH = "/dev/.pinfold"  # Where a sandbox has execd's Python, and the scripts in `share`.
SAVED = "EXECD_SAVED_"  # Before the name of a variable that is set aside to start that Python.
OWN_ADDRESS = "198.18.0.1"  # Every sandbox's, from a range that no real network has.


class Refusal(Exception):
    """execd's answer to a request that it did not carry out. `code` is a public error code."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


# Stands in execd's own compiled filter for the secret that execd chooses.
COOKIE_PLACEHOLDER = 0x7A11C00C_5EC2E7ED
