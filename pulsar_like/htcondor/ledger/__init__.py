"""Stores each job's latest attempt durably, through conditional writes."""
