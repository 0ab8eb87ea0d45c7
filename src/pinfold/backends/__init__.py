"""Where a sandbox lives: on this machine, or on a server. `base` has the interface."""
