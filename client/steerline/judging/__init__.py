"""Judging replies: whether each shows a trait, and whether it is fluent. docs/judging.md has the method.

`judges.open_judge` gives a `Judge`, which has a `name` and scores `trait`. `fluency.fluency` scores fluency.
"""
