"""Results, results.json, the HTML report and safe writes."""
