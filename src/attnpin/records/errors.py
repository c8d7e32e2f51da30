"""The errors that attnpin adds to `ValueError` and `TypeError`."""


class BackendError(RuntimeError):
    """No permitted backend can run the request. The message lists each one's reasons."""


class InvarianceError(RuntimeError):
    """A model can't be given the guarantee, or was seen to break it."""
