"""`sensord run`: lifecycle, control and metrics around a live engine."""
