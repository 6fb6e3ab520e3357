import logging

import fxfuse
from tests.cli import factories, running


def test_a_report_prints_as_inspect_does_and_logs_each_remark(caplog):
    with caplog.at_level(logging.DEBUG, "fxfuse"):
        report = fxfuse.explain(*factories.stack(), strict=True)
    assert [record.args[0] for record in caplog.records if record.name == "fxfuse"] == report.remarks
    assert str(report) in running.fxfuse("inspect", running.factory("stack")).stdout


def test_in_a_notebook_names_stay_text():
    shown = fxfuse.Report([fxfuse.Remark("missed", "norm", "<script>[bold]", "", "a <b>")], 1)._repr_html_()
    assert shown.startswith("<pre")
    assert "norm in &lt;script&gt;[bold]: a &lt;b&gt;" in shown


def test_misses_on_different_lines_are_not_folded():
    remarks = [fxfuse.Remark("missed", "norm", f"h.{n}.ln.1", f"m.py:{n // 2}", "why") for n in range(3)]
    assert str(fxfuse.Report(remarks, 1)).split("\n\n") == [
        "missed norm in h.*.ln.1 (2 times): why\n  m.py:0:",
        "missed norm in h.2.ln.1: why\n  m.py:1:",
    ]
