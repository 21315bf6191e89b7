"""What can go wrong."""


class ParametersInvalid(ValueError, RuntimeError):
    """The caller's mistake. It has MindIE-SD's name, and torch's handlers catch it too."""


class Unsupported(Exception):
    """A kernel cannot take this problem. The message says why."""


class Unsuited(Unsupported):
    """As above, but a model that names the kernel for all its layers gets the default here."""


def require(condition: object, reason: str) -> None:
    """For a kernel's limits: raises `Unsupported(reason)` unless the condition holds."""
    if not condition:
        raise Unsupported(reason)


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
