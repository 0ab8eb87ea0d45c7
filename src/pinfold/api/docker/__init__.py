"""Docker's Engine API, on named sandboxes. It runs in their daemon, with no web framework."""


def client_env(socket: str) -> dict[str, str]:
    """There is no BuildKit, and published ports are on the client's own loopback."""
    return {
        "DOCKER_HOST": f"unix://{socket}",
        "DOCKER_BUILDKIT": "0",
        "TESTCONTAINERS_HOST_OVERRIDE": "localhost",
        "TESTCONTAINERS_CONNECTION_MODE": "docker_host",
    }
