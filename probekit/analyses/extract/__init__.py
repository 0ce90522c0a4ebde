"""Reading a process off a model's predictions."""
