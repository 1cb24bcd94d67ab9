"""`NamedTuple` and `TypedDict` for the modules that a warm load imports.

The standard ones compile code for each class, which was a fifth of a warm load's time.
"""

from typing import TYPE_CHECKING

__all__ = ["NamedTuple", "TypedDict", "cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
    from typing import NamedTuple, TypedDict
else:
    from operator import itemgetter

    TypedDict = dict

    class cached_property:
        """A cached property without Python 3.11's lock, which a forked child may never see released."""

        def __init__(self, compute):
            self._compute = compute

        def __get__(self, instance, owner):
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))

    class NamedTuple(tuple):
        def __init_subclass__(cls):
            if NamedTuple not in cls.__bases__:
                return
            cls._fields = tuple(cls.__annotations__)
            cls._field_defaults = {name: vars(cls)[name] for name in cls._fields if name in vars(cls)}
            for index, name in enumerate(cls._fields):
                setattr(cls, name, property(itemgetter(index)))

        def __new__(cls, *values, **named):
            fields = cls._fields
            if named or len(values) != len(fields):
                rest, known = fields[len(values) :], cls._field_defaults | named
                if len(values) > len(fields) or not known.keys() >= {*rest} >= named.keys():
                    raise TypeError(
                        f"{cls.__name__} takes {fields}, not {len(values)} values and {(*named,)}"
                    )
                values += tuple(map(known.__getitem__, rest))
            return tuple.__new__(cls, values)

        def __getnewargs__(self):
            return tuple(self)

        def _asdict(self):
            return dict(zip(self._fields, self, strict=True))

        def _replace(self, **changes):
            return type(self)(**self._asdict() | changes)
