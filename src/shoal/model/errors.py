"""The errors that users catch. `shoal.exceptions` publishes them."""


class ShoalError(Exception):
    """The base of all of Shoal's errors."""


class ConfigError(ShoalError, ValueError):
    """A configuration or workload file has a mistake."""


class AdmissionError(ShoalError):
    """A queue does not exist, or refuses this application."""


class InfeasibleError(ShoalError):
    """No node or queue could ever hold this request, or a booking does not fit beside the others."""
