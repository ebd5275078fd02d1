"""Talks to one schedd, through the bindings or the command-line tools."""
