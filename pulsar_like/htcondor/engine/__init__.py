"""Submits each job once, follows it to its end, and removes what must leave the queue."""
