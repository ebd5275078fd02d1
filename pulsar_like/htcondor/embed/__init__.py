"""Holds what several adapters share: the engines for job scripts, and for jobs that are whole clusters."""
