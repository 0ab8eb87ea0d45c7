from tests.sandbox.rig import work  # noqa: F401
