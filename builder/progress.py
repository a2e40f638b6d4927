"""How a build tells its caller where it is."""


class Progress:
    """Says nothing. A display overrides these."""

    def stage(self, title: str, total: int | None = None) -> None:
        """A stage begins, and the one before it has ended."""

    def advance(self, amount: int = 1) -> None:
        """Part of the stage's total is done."""

    def warn(self, message: str) -> None:
        """The build goes on, but the user should know."""
