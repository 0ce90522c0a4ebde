"""The code behind each section of a task. `probekit.runs.stage` says what a stage must offer."""
