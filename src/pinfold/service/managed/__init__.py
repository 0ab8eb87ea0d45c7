"""One sandbox that has not ended, and what the server does for it."""
