"""Recorded scans, and saved trackers."""
