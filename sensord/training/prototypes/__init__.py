"""Training of the embedding of channels, and selection of the channels that a lesson stores."""
