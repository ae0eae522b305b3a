"""The outputs. `registry` lists those of `analyze` and `run`."""
