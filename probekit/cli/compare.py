"""probekit compare"""


def command() -> None:
    """Not wired yet."""
