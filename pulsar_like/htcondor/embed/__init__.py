"""What the adapters of several hosts share: job scripts, and jobs that are whole clusters."""
