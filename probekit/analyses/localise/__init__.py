"""Which components write a target to the stream, and which are needed for it."""
