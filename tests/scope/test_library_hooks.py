"""The order and the failures of libraries' hooks, with several in one scope."""

import pytest
from support import cuda

from threadctx import gpu_context
from threadctx._scope import hooks, registry
from threadctx._scope.library_hooks import Exchange

pytestmark = pytest.mark.simulated_gpus(1)


@pytest.mark.parametrize("decorated", [False, True])
@pytest.mark.parametrize(
    ("failing", "expected"),
    [
        ("", "+a +b +c body -c -b -a"),
        ("+b", "+a +b -a"),
        ("+c -a", "+a +b +c -b -a"),
        ("-c -a", "+a +b +c body -c -b -a"),
        ("body -b", "+a +b +c body -c -b -a"),
    ],
)
def test_each_hook_entered_is_undone_and_the_first_error_wins(failing, expected, decorated):
    log, armed = [], []

    def note(event):
        assert cuda.stack() == [cuda.primary(0)]
        log.append(event)
        if event in armed:
            raise KeyError(event)
        return event.replace("+", "-")

    def run():
        log.clear()
        if decorated:
            return gpu_context(0)(note)("body")
        with gpu_context(0):
            note("body")

    made = tuple(Exchange(lambda: True, note, note, f"+{name}") for name in "abc")
    registry.prepare()
    hooks.library_hooks_for = lambda ref: (made, True)
    for _ in range(4):
        run()
    armed[:] = failing.split()
    errors = []
    try:
        run()
    except KeyError as error:
        errors += error.args
    assert (log, errors, cuda.stack()) == (expected.split(), armed[:1], [])
    armed.clear()
    run()
    assert (len(log), cuda.stack()) == (7, [])
