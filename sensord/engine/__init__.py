"""The stages between a `Source` and the `Sink`s, shared by `analyze`, `run`, log input and training."""
