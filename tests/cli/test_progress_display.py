"""What a build writes to a log."""

from rich.console import Console

from aotpack.cli.progress_display import displaying_progress


def test_a_log_gets_a_download_and_a_long_stage_now_and_then(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(
        "aotpack.cli.progress_display.Console",
        lambda **options: Console(**options, get_time=lambda: clock[0]),
    )
    with displaying_progress() as progress:
        progress.download("config.json", 500, 500)
        for clock[0], done in ((0, 0), (5, 10), (10, 20), (14, 70)):
            progress.download("[red]model", done << 20, 70 << 20)
        progress.stage("Calibrating", total=8)
        for clock[0] in (19, 24):
            progress.advance()
    assert capsys.readouterr().err.splitlines() == [
        "Downloading [red]model",
        "  20.0 MiB of 70.0 MiB, 2.0 MiB/s, 0:00:25 left",
        "  70.0 MiB of 70.0 MiB, 5.0 MiB/s, 0:00:00 left",
        "Calibrating",
        "  25%, 0:00:30 left",
    ]
