"""Infer the message formats of unknown protocols, and validate traffic against the learned profiles."""
