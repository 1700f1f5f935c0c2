"""The user's end of the wire: how a warden is reached, the one connection to it, and the typed calls on that."""
