"""A sandbox's files, as clients see them."""
