"""Turns the user's files into requests: compose files, Dockerfiles, images and packages."""
