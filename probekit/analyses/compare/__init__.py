"""Compare the predictions and representations of models."""
