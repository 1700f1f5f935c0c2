"""A cell's outer network, and the gateway at its far end."""
