"""Gates: decisions on a plan's results, their sealed records, and the check that `run` makes of them."""
