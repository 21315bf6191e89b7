"""The logic of the release workflow."""
