"""Hosts, packets and connections, serialized to capture files. This package opens no socket."""
