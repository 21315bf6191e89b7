"""The simulator's exceptions."""


class SimulationError(RuntimeError):
    """The program did something that a real NPU would punish, or that is not simulated."""


class NotSimulatedError(RuntimeError):
    """Counts or faults were asked for in a process that is not on the simulator."""
