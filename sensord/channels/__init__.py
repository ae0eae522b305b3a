"""Channels: long-lived summaries of one client's contacts with one server and port. See docs/channels.md."""
