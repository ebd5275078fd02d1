"""Reads metrics with Prometheus's own parser."""

import contextlib
import http.client

from prometheus_client.parser import text_string_to_metric_families


class Metrics:
    def __init__(self, text):
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the samples that have these labels, or None if there are none."""
        wanted = (one for one in self.samples if one.name == f"pulsar_like_{name}")
        values = [one.value for one in wanted if labels.items() <= one.labels.items()]
        return sum(values) if values else None


def scrape(port):
    """The metrics are empty while nothing listens."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        try:
            connection.request("GET", "/metrics")
            return Metrics(connection.getresponse().read().decode())
        except ConnectionError:
            return Metrics("")
