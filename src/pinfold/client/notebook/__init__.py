"""Jupyter kernels. `share/notebook` runs in the sandbox, and all that it says is checked here."""
