"""Checks on the NPU that is present what the tests can only check on a simulated one."""
