from contextlib import contextmanager
from itertools import count

import pytest


@pytest.fixture
def dies_at(monkeypatch):
    """Within it, the `call`-th call of a function must come, and is interrupted as by Ctrl-C."""

    @contextmanager
    def interrupted(owner, name, call):
        original, calls = getattr(owner, name), count(1)

        def dying(*args):
            if next(calls) == call:
                raise KeyboardInterrupt
            return original(*args)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, dying)
            yield

    return interrupted
