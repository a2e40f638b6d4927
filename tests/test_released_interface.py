"""What a release has promised stays. Anything may be added that old callers can ignore."""

from pathlib import Path

import pytest

from support import interface

RELEASED = Path(__file__).with_name("released_interface.txt")


def parse(lines):
    """For each name, its parameters as {name: (position or None, default or "")}."""
    names = {}
    for line in lines:
        name, _, rest = line.partition("(")
        items = rest.removesuffix(")").split(", ") if rest else []
        positional = items.index("*") if "*" in items else len(items)
        names[name] = {
            item.partition("=")[0]: (index if index < positional else None, item.partition("=")[2])
            for index, item in enumerate(items)
            if item not in ("*", "")
        }
    return names


def keeps(before, now):
    return bool(now) if before == "..." else before in ("", now)


def breaks(released, current):
    current = parse(current)
    for name, before in parse(released).items():
        if (now := current.get(name)) is None:
            yield f"{name}: gone"
            continue
        for parameter, (position, default) in before.items():
            if parameter not in now:
                yield f"{name}: {parameter} is gone"
            elif position not in (None, now[parameter][0]):
                yield f"{name}: {parameter} has moved"
            elif not keeps(default, now[parameter][1]):
                yield f"{name}: {parameter} has lost its default of {default}"
        for parameter, (_, default) in now.items():
            if parameter not in before and not default:
                yield f"{name}: {parameter} is new, and has no default"


def test_nothing_that_was_released_has_gone_or_changed():
    released = [line for line in RELEASED.read_text().splitlines() if line and line[0] != "#"]
    found = list(breaks(released, interface.lines()))
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ("f(a, b=1, new=0, *, c=2, newer=0)", []),
        ("f(a=0, b=1, c=2)", []),
        ("g(a, b=1, *, c=2)", ["f: gone"]),
        ("f(a, b=1)", ["f: c is gone"]),
        ("f(a, *, b=1, c=2)", ["f: b has moved"]),
        ("f(a, b=2, *, c=2)", ["f: b has lost its default of 1"]),
        ("f(a, b=1, *, c)", ["f: c has lost its default of ..."]),
        ("f(a, b=1, *, c=2, d)", ["f: d is new, and has no default"]),
    ],
)
def test_only_a_change_that_breaks_a_caller_counts(current, expected):
    assert list(breaks(["f(a, b=1, *, c=...)"], [current])) == expected
