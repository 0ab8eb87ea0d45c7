"""Waiting, in the same code for threads and for asyncio, and calling work off."""
