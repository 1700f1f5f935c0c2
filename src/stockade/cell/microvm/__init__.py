"""The microVM ring: the guest, the hypervisors that boot it, and their jail."""
