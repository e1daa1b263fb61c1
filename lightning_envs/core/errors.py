"""The errors that end a launch."""


class LaunchError(RuntimeError):
    """The launch cannot become one correct job. The message gives the cause and the fix."""


class LaunchTimeout(LaunchError, TimeoutError):
    """A wait for other ranks reached its deadline."""
