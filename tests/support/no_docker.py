"""A pytest plug-in: no test, and nothing that a test starts, may find the machine's own Docker engine."""

import os

for name in [name for name in os.environ if name.startswith("DOCKER_") or name == "SFT_CONTAINER"]:
    del os.environ[name]
os.environ["DOCKER_HOST"] = "unix:///dev/null"
os.environ["DOCKER_CONFIG"] = "/nonexistent"  # Holds registry credentials, and contexts that name other engines.
