"""Identify known protocols by signature, and extract payload features."""
