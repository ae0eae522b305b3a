"""Suricata's EVE format."""
