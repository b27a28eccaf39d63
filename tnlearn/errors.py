"""The exceptions that tnlearn raises, besides Python's own."""

_SHOWN = 40  # characters of a long line that an error shows on either side of the place


class ExpressionError(ValueError):
    """An expression cannot be compiled.

    `cause` says what is wrong, `text` is the expression, and `span` is the place in it, as (start, end) offsets.
    """

    def __init__(self, cause: str, text: str = "", span: tuple[int, int] = (0, 0)) -> None:
        super().__init__(cause, text, span)
        self.cause, self.text, self.span = cause, text, span

    def __str__(self) -> str:
        if not self.text.strip():
            return self.cause
        start, end = self.span[0], min(self.span[1], self.span[0] + 2 * _SHOWN)
        first, last = max(0, start - _SHOWN), end + _SHOWN
        before = "..." if first > 0 else ""
        after = "..." if last < len(self.text) else ""
        shown = "".join(c if c.isprintable() else " " for c in self.text[first:last])
        marks = " " * (len(before) + start - first) + "^" * max(1, end - start)
        return f"{self.cause} (column {start + 1})\n  {before}{shown}{after}\n  {marks}"


class InputError(ValueError, RuntimeError):
    """A tensor does not fit a layer. It is also a RuntimeError, which is what `torch.nn` layers raise."""


class BackendError(RuntimeError):
    """A route that was forced cannot run, or kernels cannot be compiled for the GPU that was named."""
