"""The one exception that stands for a user's mistake."""


class UserError(Exception):
    """Names a cause and its mend in a line or two. The command line prints it with no traceback and exits 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
