"""How a success came about, from its transcript."""
