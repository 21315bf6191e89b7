"""Chip capabilities, fingerprints, a safe file store and kernel checks for Ascend NPUs."""
