"""probekit fit_hmm"""


def command() -> None:
    """Not wired yet."""
