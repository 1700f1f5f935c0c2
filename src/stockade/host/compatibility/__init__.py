"""What gVisor breaks, tried on this host."""
