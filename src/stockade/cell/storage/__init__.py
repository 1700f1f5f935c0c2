"""A cell's disks, on the host's side."""
