"""Utilities that depend on no stage: threads, buffers, text, compression and package resources."""
