"""The call monitor: it judges each tool call before it runs, through Inspect's approval API."""
