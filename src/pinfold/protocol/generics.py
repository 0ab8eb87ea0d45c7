"""`typing`'s base classes for type checkers, and empty ones at run time, where it is too slow."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Generic as Generic
    from typing import TypedDict as TypedDict
else:
    TypedDict = object

    class Generic:
        __class_getitem__ = classmethod(lambda cls, _: cls)
