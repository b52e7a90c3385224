from isograd.engine import run_folder


def test_unreadable_metrics_are_left_out_with_a_notice(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(run_folder.log.parent, "propagate", True)
    folder = run_folder.RunFolder(tmp_path)
    folder.metrics.write_text('{"step": 1, "eval/x": 2}\n\n[]\n{"step": 2}\n{"step": 3, "lo')
    assert folder.last_values() == {"step": 2, "eval/x": 2}
    assert "2 line(s) are left out as unreadable, from line 3" in caplog.text
