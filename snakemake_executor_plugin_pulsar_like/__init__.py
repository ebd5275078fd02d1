"""Snakemake finds its plugins by the names of top-level packages. Nothing else imports this one."""

from pulsar_like.hosts.snakemake import Executor, ExecutorSettings, common_settings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]
