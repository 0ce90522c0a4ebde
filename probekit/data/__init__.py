"""Tokens, sequences, the rows made from them, and their folds. No process is needed here."""
