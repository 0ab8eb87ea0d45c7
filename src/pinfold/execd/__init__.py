"""The daemon that is PID 1 in every sandbox. See docs/internals/protocol.md."""
