"""Plans, gates and benchmark presets: an evaluation programme, from its plan to its sign-off."""
