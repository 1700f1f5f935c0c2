"""Rates, comparisons and trends."""
