"""Runs something just before each system call that changes a file."""

import os
from contextlib import contextmanager

CHANGING = "open", "pwrite", "fsync", "rename", "replace", "unlink", "mkdir", "rmdir"


@contextmanager
def before_each_change(action, calls=CHANGING):
    """`action` takes the number of the call, from 0. Its own calls do not count."""
    real, count, is_inside = {name: getattr(os, name) for name in calls}, 0, False

    def watched(name):
        def call(*arguments, **options):
            nonlocal count, is_inside
            if not is_inside and (name != "open" or arguments[1] & os.O_CREAT):
                count, is_inside = count + 1, True
                try:
                    action(count - 1)
                finally:
                    is_inside = False
            return real[name](*arguments, **options)

        return call

    vars(os).update({name: watched(name) for name in calls})
    try:
        yield
    finally:
        vars(os).update(real)
