"""The public `Run` and `Cell`, which the provider and the commands use too."""
