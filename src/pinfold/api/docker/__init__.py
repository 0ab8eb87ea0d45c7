"""Docker's Engine API, on named sandboxes. It runs in their daemon, with no web framework."""
