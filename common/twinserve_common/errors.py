class StartupError(Exception):
    """A reason not to start, phrased as the one line that the user sees."""
