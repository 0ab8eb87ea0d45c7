from contextlib import contextmanager

import pytest


@contextmanager
def refused(code, kind, match=None):
    """The error may also be of the class that it was released with, but `kind` comes first."""
    with pytest.raises(kind, match=match) as caught:
        yield
    assert (caught.type.__name__, caught.value.code) == (kind.__name__, code), caught.value
