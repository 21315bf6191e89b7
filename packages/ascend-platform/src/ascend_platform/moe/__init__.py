"""Mixtures of experts. Nothing here reads the device, so a whole layer can be captured."""
