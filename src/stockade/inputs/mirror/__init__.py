"""Fetches the packages that fill a mirror."""
