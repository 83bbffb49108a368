import shutil
import stat
from pathlib import Path

import pytest

from panda_kit.errors import KitError, OutputExistsError
from panda_kit.outputs import check_output, is_replaceable, remove_output, write_output


def write_text(path, text, **options):
    with write_output(path, **options) as temporary_path:
        temporary_path.write_text(text)


@pytest.fixture
def output(tmp_path):
    path = tmp_path / "run/grades.csv"
    write_text(path, "first")
    return path


def test_write_output_replaces_own_unchanged_file(output):
    write_text(output, "second")
    assert output.read_text() == "second"


@pytest.mark.parametrize("content", ["", "image_id,isup_grade\na,1\n"])
def test_write_output_rejects_user_file(tmp_path, content):
    path = tmp_path / "truth.csv"
    path.write_text(content)
    with pytest.raises(OutputExistsError, match=r"truth\.csv: exists .* --overwrite"):
        write_text(path, "grades")
    assert not remove_output(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == content


def test_write_output_rejects_edited_file_until_overwrite(output):
    output.write_text("edited")
    with pytest.raises(OutputExistsError, match="has changed"):
        write_text(output, "second", is_legacy_output=lambda path: True)
    write_text(output, "second", overwrite=True)
    assert is_replaceable(output)
    output.write_text("edited")  # the user restores a backup
    assert not is_replaceable(output)


def test_write_output_keeps_edit_made_while_writing(output):
    with pytest.raises(OutputExistsError), write_output(output) as temporary_path:
        temporary_path.write_text("second")
        output.write_text("edited")
    assert output.read_text() == "edited"


def test_write_output_keeps_file_mode(output):
    output.chmod(0o600)
    write_text(output, "second")
    assert stat.S_IMODE(output.stat().st_mode) == 0o600


def test_write_output_writes_through_symbolic_link(output, tmp_path):
    link = tmp_path / "link.csv"
    link.symlink_to(output)
    write_text(link, "second")
    assert link.is_symlink()
    assert output.read_text() == "second"


def test_output_stays_replaceable_after_failed_rename(output, monkeypatch):
    replace = Path.replace

    def fail_for_output(source, target):
        if target == output:
            raise OSError("power cut")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", fail_for_output)
    with pytest.raises(OSError, match="power cut"):
        write_text(output, "second")
    assert output.read_text() == "first"
    assert is_replaceable(output)


def test_record_follows_copied_directory(output, tmp_path):
    assert is_replaceable(shutil.copytree(output.parent, tmp_path / "copy") / output.name)


def test_check_output_rejects_directory_despite_overwrite(tmp_path):
    with pytest.raises(KitError, match="not a file"):
        check_output(tmp_path, overwrite=True)


def test_remove_output_leaves_no_record(output):
    assert remove_output(output)
    assert not list(output.parent.iterdir())
