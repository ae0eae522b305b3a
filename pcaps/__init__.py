"""Labelled traffic of our own making: training captures, the demo, and a benign office. See docs/training-data.md."""
