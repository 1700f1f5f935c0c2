"""Gets images from registries, daemons, archives and Debian into the store."""
