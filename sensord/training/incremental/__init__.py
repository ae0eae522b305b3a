"""Incremental updates: lessons, replay and rollback."""
