import time

from probekit import progress


def count(show=True):
    with progress.progress_bar(2, "Counting", show) as bar:
        for _ in range(2):
            time.sleep(0.01)
            bar.update()


def test_a_log_gets_plain_lines_and_only_from_long_work(capsys, monkeypatch):
    count()
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.001)
    monkeypatch.setattr(progress, "_FIRST_LOG_SECONDS", 0.001)
    count(show=False)
    count()
    lines = capsys.readouterr().err.split("\n")
    assert [line[:13] for line in lines] == ["Counting: 1/2", "Counting: 2/2", ""]
    assert lines[0].endswith("about 00:00 left")
