"""Sandboxes on a server, through its HTTP API."""
