"""Vets a plan against its task, runs it, and judges the result."""
