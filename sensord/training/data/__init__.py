"""Labelled inputs: tables, manifests and captures."""
