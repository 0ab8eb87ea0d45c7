"""Sandboxes that outlast their callers: stored on this machine, and run by a daemon on demand."""
