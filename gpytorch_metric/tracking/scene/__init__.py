"""Whole scans: which points belong to which track, and which tracks begin and end."""
