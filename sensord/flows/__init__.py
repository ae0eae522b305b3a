"""Packets to flows: the connection table, flow features and windowed aggregates."""
