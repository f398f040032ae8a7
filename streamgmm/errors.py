"""Errors that a user can act on. Each message names the cause and, where there is one, the remedy."""


class StreamGMMError(Exception):
    """The base of every error that the commands print as one line, without a traceback."""


class InputError(StreamGMMError, ValueError):
    """Rows or options that cannot be used as given."""


class OptionError(InputError):
    """Takes the option's name and a complaint, so that an interface can put its own name in front."""

    def __str__(self) -> str:
        return " ".join(self.args)


class ModelFileError(StreamGMMError):
    """A model file that is missing, damaged, or written by a newer release."""


def wrong_width(values: int, width: int | None, owner: str = "the model") -> str:
    return f"{values} values, but {owner} has {width} dimensions"
