"""What the analyses share: the set-up, controls, readouts, statistical tests and verdict."""
