"""A probe's finding at one site, as one line in the summary of an analysis that builds on it."""

from typing import Any

import pandas as pd

from probekit.reporting.checks import Check
from probekit.reporting.tables import format_cell as number


def reading_check(line: Any) -> Check:
    """Return that check, from a site's line in the probe's table."""
    passed = None if pd.isna(line["supported"]) else bool(line["supported"])
    if str(line["verdict"]) == "not_learned":  # also where a control leaves nothing to explain
        passed = False
    figures = "too few prefixes differ there to hold any out"
    if pd.notna(line["r2"]):
        figures = (
            f"held-out R² {number(line['r2'])}, untrained {number(line['untrained_r2'])}, history "
            f"{number(line['history_r2'])}; the probe's verdict is {number(line['verdict'])}"
        )
    return Check("read", "Can be read", passed, figures)
