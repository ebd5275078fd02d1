"""Adapters: each maps the shared module's vocabulary onto one application. Import the one that you need."""
