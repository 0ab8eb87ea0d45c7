"""A sandbox's files: what is mounted where, and what guards the user's own."""
