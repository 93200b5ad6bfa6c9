"""How a failure is worded on the terminal."""


def describe(error: Exception) -> str:
    """The error as a message for a person, safe to print."""
    if isinstance(error, OSError) and error.filename is not None:
        return printable(f"{error.filename}: {error.strerror}")
    if isinstance(error, ValueError):
        return printable(str(error))
    return printable(f"{type(error).__name__}: {error} (--traceback shows where)")


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
