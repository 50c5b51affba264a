"""Room for many requests at once."""

import resource


def allow_connections() -> None:
    """Each takes a file descriptor, and a process usually starts with leave for only 1,024."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(most, 65_536)), most))
