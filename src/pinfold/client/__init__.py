"""The public library. It reaches a sandbox only through `backends.base`."""
