import re
import sys

from panda_kit.cli import main


def test_doctor_reports_installed_and_missing_parts(minimal_bundle, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "openslide", None)
    monkeypatch.setenv("KAGGLE_API_TOKEN", "made-up-secret")
    assert main(["doctor", "--weights", str(minimal_bundle)]) == 0
    output = capsys.readouterr().out
    for pattern in [
        r"missing +format +Hamamatsu.*pip install openslide-python openslide-bin",
        r" device ",
        r"ok +runtime +(OpenVINO|torch)",
        r"ok +bundle +tiny",
        r"ok +credentials .*KAGGLE_API_TOKEN",
    ]:
        assert re.search(pattern, output)
    assert "made-up-secret" not in output


def test_doctor_fails_when_bundle_does_not_load(tmp_path, capsys):
    assert main(["doctor", "--weights", str(tmp_path)]) == 1
    assert re.search(r"broken +bundle .*no manifest\.json", capsys.readouterr().out)


def test_doctor_reports_broken_torch(tmp_path, monkeypatch, capsys):
    (tmp_path / "torch.py").write_text("raise OSError('libtorch.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)  # workers inherit the import path
    assert main(["doctor"]) == 1
    assert re.search(r"broken +torch .*libtorch\.so is missing", capsys.readouterr().out)
