"""The exception that stands for a user's mistake."""


class UserError(Exception):
    """Names a cause and its mend in a line or two. The command line prints it with no traceback and exits 2."""


class SourceMissing(UserError):
    """A source is not there. A run that has pinned its shards can do without it."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
