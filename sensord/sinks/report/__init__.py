"""Render report.html: one self-contained file that starts with an overview and makes no network request."""
