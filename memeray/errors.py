"""The errors that memeray raises on purpose."""


class UserError(Exception):
    """A mistake in the input or the settings. The message names the thing, the cause and the way out."""


class RowError(UserError):
    """One row cannot be read. The rest of the data may be fine."""


class Divergence(UserError):
    """Every worker meets it at the same step, and the same settings would meet it again."""


class Refusal(UserError):
    """The work was done, and its result is not good enough to keep."""


class Failure(Exception):
    """Something outside the input gave way, and the same command may succeed later. The message names it."""


def check_format(found: int, supported: int, what: object) -> None:
    if found > supported:
        raise UserError(f"{what} has format version {found}; this memeray reads up to {supported}. Upgrade memeray.")
