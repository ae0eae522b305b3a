"""Fitting the detector that the engine runs."""
