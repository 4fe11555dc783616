"""The errors that reach users as one line, with no traceback."""


class UsageError(ValueError):
    """A flag, setting or file cannot be used. The text names the cause and the remedy."""


class CertificateError(UsageError):
    """The TLS files are all there, but no connection could be made with them."""


class WireError(ValueError):
    """Bytes that should hold a record do not."""
