"""Detectors that follow what a host does over days: lateral movement, guessing, slow scans and spoofing."""
