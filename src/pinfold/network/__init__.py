"""A sandbox's way out (`gateway`) and the host's way in (`inbound`).

Nothing is imported here: the keeper loads `netns` alone, and must stay small.
"""
