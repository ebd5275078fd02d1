"""Turns the bytes of an event log into events, and the events into a summary of each job."""
