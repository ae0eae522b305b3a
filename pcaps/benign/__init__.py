"""Benign scenarios, especially those that resemble attacks. An activity is one host's traffic over a time range."""

from pcaps.benign import devices, lan, media, monitoring, name_resolution, servers, transfers, vendors, web, windows

__all__ = [
    "devices",
    "lan",
    "media",
    "monitoring",
    "name_resolution",
    "servers",
    "transfers",
    "vendors",
    "web",
    "windows",
]
