"""Each adapter in this package connects one application to the shared module. Import the one that you need."""
