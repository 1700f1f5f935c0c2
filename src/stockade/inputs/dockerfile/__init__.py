"""A Dockerfile and its context, as a request to build."""
