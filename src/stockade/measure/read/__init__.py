"""Reads logs and tables into runs of samples."""
