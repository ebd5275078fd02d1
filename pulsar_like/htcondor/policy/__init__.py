"""Decides what a job's state is, from what is known and the time. It never calls a schedd or a ledger."""
