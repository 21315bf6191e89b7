"""A host buffer with a device view."""
