"""probekit sweep"""


def command() -> None:
    """Not wired yet."""
