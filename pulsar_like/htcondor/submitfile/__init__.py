"""Turns a job's spec and its destination into the text of a submit description."""
