"""Records what is observed of a run, holds it to its budgets and triggers, and tells those who must know."""
