"""Training of the channel model."""
