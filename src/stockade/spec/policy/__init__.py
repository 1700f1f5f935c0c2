"""The policy, a file for each of its sections."""
