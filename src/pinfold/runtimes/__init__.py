"""What runs a sandbox. `base` has the interface, and each package here is one runtime.

A package's `runtime` module is for the caller, and its `launcher` module for the keeper. The other
modules here are parts that runtimes share.
"""
