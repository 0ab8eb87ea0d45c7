"""A sandbox's processes, and the ways in which clients see them."""
