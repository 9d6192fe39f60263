"""Training of the locator and of the disc and cup network. Requires the `train` extra."""
