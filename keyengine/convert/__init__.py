"""Turns what a stock fleet has into a request log. docs/converting.md lists the inputs."""
