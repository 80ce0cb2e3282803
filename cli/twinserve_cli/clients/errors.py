from collections.abc import Iterator
from contextlib import contextmanager


class ClientError(Exception):
    """Why a command could not do its work, phrased as the one line that the user sees."""


@contextmanager
def needing_extra(purpose: str) -> Iterator[None]:
    """Goes around the import of a package that a server has no use for."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ClientError(f"{purpose} needs {error.name}: pip install '.[clients]'") from error
