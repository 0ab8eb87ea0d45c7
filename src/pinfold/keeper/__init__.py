"""The keeper's process, which `host.keeper_client` starts. `server` describes it."""
