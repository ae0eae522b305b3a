"""Capture from network interfaces. The entry point is `interfaces.LiveInput`."""
