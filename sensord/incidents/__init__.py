"""Aggregation, correlation and explanation of predictions as incidents."""
