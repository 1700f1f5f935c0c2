"""What a client can ask of the warden: a request type and a reply type for each operation, used by both ends."""
