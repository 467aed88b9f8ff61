"""The errors that bad input raises."""


class StrataError(Exception):
    """Something that the user can put right. The message is for them and names the cause."""


class ModelError(StrataError):
    """A model's files are missing, damaged or of a kind that Strata does not run."""


class DeviceError(StrataError):
    """A device is not there, or cannot hold what was asked of it."""
