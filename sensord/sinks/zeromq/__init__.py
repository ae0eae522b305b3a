"""Alerts over ZeroMQ: the publisher, and the subscriber of `sensord watch`."""
