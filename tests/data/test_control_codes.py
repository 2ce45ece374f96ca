import io
import logging
import sys

import pytest

from fusedet.commands import main
from fusedet.console import Console, guarded_streams
from tests.data.builders import write, yolo_set

CODES = "\x1b]0;title\x07\x1b[2J\x9b31m"
SPELT = r"\x1b]0;title\x07\x1b[2J\x9b31m"


def test_names_of_classes_and_files_are_spelt_out(tmp_path, monkeypatch, capsys):
    write(yolo_set(tmp_path) / "classes.txt", f"person\n{CODES}")
    write(tmp_path / f"labels/train/{CODES}.txt", "")
    monkeypatch.setattr("sys.argv", ["fusedet", "inspect", str(tmp_path), "--pairs", "0"])
    with pytest.raises(SystemExit):
        main()
    shown = capsys.readouterr().out
    assert f"{SPELT}.txt" in shown
    assert r"1 \x1b]0;title" in shown
    assert not set(shown) & set("\x1b\x07\x9b")

    monkeypatch.setattr("sys.argv", ["fusedet", "inspect", str(tmp_path / CODES)])
    with pytest.raises(SystemExit) as refusal:
        main()
    assert refusal.value.code == f"fusedet: {tmp_path}/{SPELT} doesn't exist"


def test_a_terminal_gets_our_colours_and_no_others(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    with guarded_streams():
        logging.lastResort.handle(logging.makeLogRecord({"msg": CODES}))
        Console(stderr=True, color_system="standard").print("\x1b[2J", style="bold", markup=False, highlight=False)
    assert terminal.getvalue() == f"{SPELT}\n\x1b[1m\\x1b[2J\x1b[0m\n"
