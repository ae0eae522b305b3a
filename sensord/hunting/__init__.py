"""Summaries for an analyst: ranked channels, grouped records, and indicators that are safe to block."""
