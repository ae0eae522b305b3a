"""Atomic writes, directory locks and file ownership, for every command."""
