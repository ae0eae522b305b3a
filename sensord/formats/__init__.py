"""Encoders for the Zeek and EVE record formats, shared by sinks, plugins and log sources."""
