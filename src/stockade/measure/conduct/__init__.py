"""What an agent did, from its cell's evidence."""
