"""The link between a sandbox that has a network stack of its own, and its network namespace.

The gateway listens in that namespace, as for any sandbox, but loopback is now on the far side.
So execd relays: see execd/relay.py.
"""

DEVICE = "sandbox"  # The namespace's end.
GATEWAY_ADDRESS = "198.18.0.2"  # That end's. The sandbox's is OWN_ADDRESS.
PREFIX, BROADCAST = 30, "198.18.0.3"
RELAY_PORT = 61082
REQUEST_BYTES = 64
CONNECTED, REFUSED = b"+", b"-"


def request(address: str, port: int) -> bytes:
    """What the gateway's end sends first to RELAY_PORT, for a connection from inside."""
    return f"{address} {port}".encode().ljust(REQUEST_BYTES)
