"""Drives whole vLLM engines for decode.py and versus.py. It runs in the peer's environment too."""
