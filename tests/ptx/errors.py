"""What the interpreter raises."""


class UnsupportedError(Exception):
    """The PTX holds something that the interpreter does not know."""


class KernelError(Exception):
    """A kernel, or a call of the driver, did something that is undefined on a GPU."""


class LaneError(Exception):
    """A fault in one lane. The machine adds the line and the thread, and raises it as a `KernelError`."""

    def __init__(self, message, lane):
        super().__init__(message)
        self.lane = int(lane)
