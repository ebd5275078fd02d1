"""Defines what every other layer uses: errors, statuses, specs, settings, holds and attempts."""
