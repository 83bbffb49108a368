from collections import Counter

import pytest

from panda_kit.errors import KitError
from panda_kit.tables import IdEntry, Label, read_id_table, read_labels


@pytest.fixture
def write_csv(tmp_path):
    def write_csv(text, encoding="utf-8"):
        path = tmp_path / "table.csv"
        path.write_text(text, encoding)
        return path

    return write_csv


@pytest.mark.parametrize("header", ["image_id\n", "Slide\n", "My slides\nFile name\n", ""])
def test_read_id_table_keeps_ids_as_text_in_order(write_csv, header):
    ids = ["NA", "007", "7", "1e5", "3.0", "nan", "sub/a b.c"]
    assert list(read_id_table(write_csv(header + "\n".join([*ids, "007"])))) == ids


def test_read_id_table_reads_pixel_sizes(write_csv):
    entries = read_id_table(write_csv("id;MPP\na;0,25\nb;\nc;0.5 µm\nd;NA\n"))
    assert entries == {"a": IdEntry(0.25), "b": IdEntry(), "c": IdEntry(0.5), "d": IdEntry()}


def test_read_id_table_reads_patient_ids(write_csv):
    entries = read_id_table(write_csv("slide,Patient\na,007\nb,P1\nc,p1\nd,P1\ne,NA\nf,\n"))
    patient_ids = [entry.patient_id for entry in entries.values()]
    assert patient_ids == ["007", "P1", "P1", "P1", None, None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image_id\n", "has no rows"),
        ("", "has no rows"),
        ("image_id,mpp\na,40x\n", "row 2: microns_per_pixel '40x' is not a number"),
        ("image_id,mpp\na,0\n", "row 2: .* is not a size"),
        ("image_id,mpp\n,0.5\n", "row 2: no image_id"),
        ("image_id,mpp\na,0.5\na,0.25\n", "row 3: a is also in row 2"),
        ("a,1\nb,2\n", "no header with image_id"),
    ],
)
def test_read_id_table_rejects_invalid_table(write_csv, text, message):
    with pytest.raises(KitError, match=message):
        read_id_table(write_csv(text))


def test_read_id_table_requires_utf8_only_in_used_columns(write_csv):
    assert list(read_id_table(write_csv("image_id,note\na,é\n", "cp1252"))) == ["a"]
    with pytest.raises(KitError, match="row 2: image_id is not UTF-8"):
        read_id_table(write_csv("image_id,note\né,a\n", "cp1252"))


@pytest.mark.parametrize(
    ("column", "text", "grade"),
    [
        *(("isup_grade", text, 3) for text in ("3", "3.0", "3,0", "GG3", "ISUP 3", "4+3=7")),
        *((column, "Negative", 0) for column in ("isup_grade", "gleason_score")),
        *(("gleason_score", text, 2) for text in ("3+4", "3 + 4 = 7", "7 (3+4)", "7a", "GS 3+4")),
        *(("Gleason", text, grade) for text, grade in [("0+0", 0), ("6", 1), ("5+3", 4), ("9", 5)]),
    ],
)
def test_read_labels_parses_grade_spellings(write_csv, column, text, grade):
    (label,) = read_labels(write_csv(f"image_id;{column}\na;{text}\n")).labels
    assert label.isup_grade == grade


@pytest.mark.parametrize(
    ("columns", "values", "message"),
    [
        ("isup_grade", "6", "'6' is not an ISUP grade"),
        ("isup_grade", "2.5", "'2.5' is not an ISUP grade"),
        ("isup_grade", "-1", "'-1' is not an ISUP grade"),
        ("isup_grade", "3+4=8", "does not add up"),
        ("isup_grade", "NA", "a has no ISUP grade"),
        ("gleason", "7", "Gleason 7 is ISUP 2 or 3"),
        ("gleason", "3+4=8", "does not add up"),
        ("gleason", "3+0", "is not a Gleason score"),
        ("gleason", "04-Mar", "is not a Gleason score"),
        ("primary,secondary", "3,", "needs a primary and a secondary"),
        ("gleason,primary,secondary", "8,3,4", "do not make Gleason score 8"),
    ],
)
def test_read_labels_rejects_invalid_grade_with_row_number(write_csv, columns, values, message):
    with pytest.raises(KitError, match=f"table.csv, row 3: .*{message}"):
        read_labels(write_csv(f"image_id,{columns}\n\na,{values}\n"))


def test_read_labels_reads_every_column(write_csv):
    path = write_csv("Slide,Primary,Secondary,Hospital,Patient,mpp\n01,4,3,Umeå,007,0.25\n")
    assert read_labels(path).labels == [Label("01", 3, (4, 3), "Umeå", "007", 0.25)]


def test_read_labels_reads_panda_training_table(shared):
    table = read_labels(shared / "data/panda/train.csv")
    assert Counter(label.centre for label in table.labels) == {"karolinska": 5456, "radboud": 5160}
    assert {label.gleason for label in table.labels if label.isup_grade == 0} == {(0, 0)}
    (contradiction,) = table.contradictions
    assert "Gleason 4+3 but ISUP grade 2" in contradiction


@pytest.mark.parametrize("spelling", ["LIÈGE", "Lie\u0300ge", "Liège.", "\uff2ciège"])
def test_read_labels_merges_spellings_of_centres_and_patients(write_csv, spelling):
    rows = [f"a,0,{spelling},{spelling}", "b,1,Liège,Liège", "c,2,Liège,Liège", "d,3,Lund,"]
    rows.append("a,0,Liège,Liège")  # repeats the first row
    labels = read_labels(write_csv("\n".join(["id,isup,centre,patient", *rows]))).labels
    assert [label.centre for label in labels] == ["Liège"] * 3 + ["Lund"]
    assert [label.patient for label in labels] == ["Liège"] * 3 + [None]


def test_read_labels_accepts_patient_rows_only_on_request(write_csv):
    path = write_csv("case,isup\nP1,2\n")
    table = read_labels(path, allow_patient_rows=True)
    assert table.is_by_patient
    assert table.labels == [Label("P1", 2, patient="P1")]
    with pytest.raises(KitError, match="no header with image_id"):
        read_labels(path)


@pytest.mark.parametrize(
    ("text", "grade"),
    [
        ("image_id,isup_grade,label\na,1,A3\n", 1),
        ("image_id,isup_grade,score,cancer_probability,label\na,1,1.2,0.9,3\n", 3),
    ],
)
def test_read_labels_uses_label_column_only_in_training_output(write_csv, text, grade):
    (label,) = read_labels(write_csv(text)).labels
    assert label.isup_grade == grade
