"""Comparing a JSON value's keys, at every depth, with those of the TypedDict that describes it."""

from types import NoneType, UnionType
from typing import get_args, get_origin, get_type_hints, is_typeddict


def assert_has_declared_keys(value, declared):
    if value is None:
        return
    if get_origin(declared) is UnionType:
        [declared] = [option for option in get_args(declared) if option is not NoneType]
    if is_typeddict(declared):
        fields = get_type_hints(declared)
        assert declared.__required_keys__ <= value.keys() <= fields.keys()
        for key, member in value.items():
            assert_has_declared_keys(member, fields[key])
    elif get_origin(declared) is list:
        [member_type] = get_args(declared)
        for member in value:
            assert_has_declared_keys(member, member_type)
    elif get_origin(declared) is dict:
        _, member_type = get_args(declared)
        for member in value.values():
            assert_has_declared_keys(member, member_type)
