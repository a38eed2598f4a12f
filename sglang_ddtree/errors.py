"""Errors that a user can mend. The command line prints them without a traceback."""

REFUSAL = "DDTREE cannot start"


class UserError(ValueError):
    """Raised with a cause and a remedy, each without its full stop."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"Error: {self.cause}. {self.remedy}."


class RefusedError(UserError):
    """DDTREE cannot serve this configuration exactly."""

    def __str__(self) -> str:
        return f"{REFUSAL}: {self.cause}. {self.remedy}."
