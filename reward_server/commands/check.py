"""Test an installation and its weights."""

EXTRA = "scorer"


def add_arguments(parser):
    pass
