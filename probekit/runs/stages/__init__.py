"""One module for each section of a task file. `probekit.runs.stage` says what each must offer."""
