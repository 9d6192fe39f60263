"""The in-process pipeline, which needs no store."""

import opticdisc
from opticdisc.workers.methods import eht
from tests.helpers.photographs import make_jpeg


def test_an_exception_in_one_method_does_not_prevent_a_result(monkeypatch):
    expected = opticdisc.analyse(make_jpeg(1))
    monkeypatch.setattr(eht, "segment", lambda *_: 1 / 0)

    result = opticdisc.analyse(make_jpeg(1))

    assert result.candidates["eht"] is None
    assert result.cdr == expected.cdr
