"""The errors that numbaformer raises on purpose. Each message names its cause."""


class Error(Exception):
    """Something that the user can put right. The command line prints it with no traceback."""


class InputError(Error, ValueError):
    """An argument, a setting or a file cannot be used."""


class DeviceError(Error, RuntimeError):
    """The device that was asked for is missing, unsuitable or out of memory."""
