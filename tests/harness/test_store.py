"""Nothing stored is lost or misread."""

import errno
import json
import os
import shutil

import pytest
from support import ROOT, write_run

import loopcost
from loopcost.measure import store
from loopcost.measure.records import Record
from loopcost.measure.store import StoreError
from loopcost.measure.writer import writing
from loopcost.study.parameters import Parameters
from loopcost.study.plan import Plan
from loopcost.study.running.schedule import schedule

POINTS = [("sums", {"n": n}, [Record("é", samples_s=[0.5, 0.25])]) for n in (1, 2)]


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", POINTS)


def lengths(folder):
    return [result.params["n"] for result in store.read_points(folder)]


def test_records_come_back_whole(tmp_path):
    record = Record("a", "compiled", "wrong", "why", 0.0, 2.0, 0, 4.0, 5.0, 6, [7.0], {"half": 0})
    (result,) = store.read_points(write_run(tmp_path, [("sums", {"n": 1}, [record])]))
    assert result.records == [record]


def test_a_kill_at_any_byte_costs_only_the_point_in_hand(run):
    whole = (run / store.POINTS).read_bytes()
    first = whole.index(b"\n")
    for cut in range(len(whole)):
        (run / store.POINTS).write_bytes(whole[:cut])
        finished = (cut >= first) + (cut >= len(whole) - 1)
        assert lengths(run) == [1, 2][:finished]
        if finished < 2:
            write_run(run, POINTS[finished:])
            assert (run / store.POINTS).read_bytes() == whole


def test_files_saved_by_windows_load_and_resume(run):
    before = store.read_header(run), store.read_points(run)
    for path in (run / store.HEADER, run / store.POINTS):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    assert (store.read_header(run), store.read_points(run)) == before
    assert lengths(write_run(run, [("sums", {"n": 3}, [])])) == [1, 2, 3]


def test_a_full_disk_keeps_finished_points(run, monkeypatch):
    def half_written(file, content):
        file.write(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        for module in ("files", "writer"):
            patch.setattr(f"loopcost.measure.{module}.write_through", half_written)
        with pytest.raises(StoreError, match="No space left"):
            write_run(run, [])
        with pytest.raises(StoreError, match="No space left"), writing(run) as writer:
            writer.append(store.StoredPoint("sums", {"n": 3}, 0, 1.0, None, []))
    assert lengths(write_run(run, [("sums", {"n": 4}, [])])) == [1, 2, 4]


def test_a_read_only_folder_can_be_read_but_not_resumed(run, monkeypatch):
    # Permissions do not bind root, so the system's refusal is played here.
    real = type(run).open

    def refusing(path, mode="r", *args, **kwargs):
        if set(mode) & set("wax+"):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real(path, mode, *args, **kwargs)

    monkeypatch.setattr(type(run), "open", refusing)
    with pytest.raises(StoreError, match="Read-only"):
        write_run(run, [])
    assert lengths(run) == [1, 2]


def test_one_writer_at_a_time(run):
    with writing(run), pytest.raises(StoreError, match="another run is writing"):
        write_run(run, [])


@pytest.mark.parametrize(
    "change",
    [
        {"machine": {"device": "Other CPU"}},
        {"machine": {"versions": {"jax": "0.13.0"}}},
        {"profile": "full"},
        {"experiments": {"sums": {"sizes": [4]}}},
    ],
    ids=str,
)
def test_a_run_made_otherwise_is_never_mixed_in(run, change):
    header = store.read_header(run) | {"experiments": {"sums": {"sizes": None}}}
    with writing(run) as writer:
        writer.begin(header)
    before = (run / store.HEADER).read_bytes()
    with (
        pytest.raises(StoreError, match=f"made otherwise .{next(iter(change))}"),
        writing(run) as writer,
    ):
        writer.begin(header | change)
    assert (run / store.HEADER).read_bytes() == before


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (store.HEADER, "", "not JSON"),
        (store.HEADER, "[1]", "not written by loopcost"),
        (
            store.HEADER,
            json.dumps({"format": store.FORMAT, "version": store.VERSION + 1}),
            "upgrade loopcost",
        ),
        (store.HEADER, json.dumps({"format": store.FORMAT, "version": 1}), "incomplete"),
        (store.POINTS, "a shopping list", "line 1, is not a point"),
        (store.POINTS, '\n{"experiment": "sums"}\n', "line 2, is not a point"),
    ],
)
def test_foreign_files_are_named_and_left_alone(run, name, content, cause):
    (run / name).write_text(content)
    with pytest.raises(StoreError, match=cause):
        write_run(run, POINTS)
    assert (run / name).read_text() == content


def test_carriage_returns_alone_end_lines(run):
    path = run / store.POINTS
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r"))
    assert lengths(write_run(run, [("sums", {"n": 3}, [])])) == [1, 2, 3]


@pytest.mark.parametrize("field", ["temp_bytes", "status", "samples_s", "facts", "variant"])
def test_a_field_of_the_wrong_type_names_its_line(run, field):
    point = json.loads((run / store.POINTS).read_text().splitlines()[0])
    point["records"][0][field] = 3 if field == "variant" else "many"
    (run / store.POINTS).write_text(json.dumps(point) + "\n")
    with pytest.raises(StoreError, match=f"line 1.*{field} cannot be"):
        store.read_points(run)


def test_a_drivers_patch_release_does_not_stop_a_resume(tmp_path):
    write_run(tmp_path, POINTS[:1], driver="580.65.06")
    assert lengths(write_run(tmp_path, POINTS[1:], driver="580.82.07")) == [1, 2]
    with pytest.raises(StoreError, match="driver"):
        write_run(tmp_path, [], driver="590.10")


def test_version_1_opens_whole_with_its_labels_read():
    folder = ROOT / "results/cpu-jax-0.11.2"
    assert store.read_header(folder)["version"] == 1
    stored = [json.loads(line) for line in (folder / store.POINTS).read_text().splitlines()]
    records = [r for point in stored for r in point["records"] if r["variant"] != "A/A"]
    table = loopcost.results(folder)
    assert list(table.variant) == [record["variant"] for record in records]
    assert [samples[0] for samples in table.samples_s] == [r["samples_s"] for r in records]
    by_label = table.drop_duplicates("variant").set_index("variant")
    assert list(by_label.loc["lax.scan unroll=2", ["family", "unroll"]]) == ["lax.scan", 2]
    assert list(by_label.loc["checkpointed body", ["family", "prevent_cse"]]) == [
        "jax.checkpoint",
        False,
    ]


def test_version_2_opens_whole_and_is_not_resumed(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-2", tmp_path / "run")
    assert store.read_header(folder)["version"] == 2
    stored = [json.loads(line) for line in (folder / store.POINTS).read_text().splitlines()]
    for old, point in zip(stored, store.read_points(folder), strict=True):
        for fields, record in zip(old["records"], point.records, strict=True):
            assert fields.items() <= vars(record).items()
    assert loopcost.results(folder).compile_s.notna().sum() > 500
    with pytest.raises(StoreError, match="an earlier loopcost"):
        write_run(folder, [])


def test_version_3_opens_whole_and_its_transformer_has_one_layer():
    folder = ROOT / "tests/stored/format-3"
    stored = [json.loads(line) for line in (folder / store.POINTS).read_text().splitlines()]
    for old, point in zip(stored, store.read_points(folder), strict=True):
        for fields, record in zip(old["records"], point.records, strict=True):
            assert fields.items() <= vars(record).items()
    table = loopcost.results(folder)
    assert set(table.query("experiment == 'transformer'").layers) == {1}
    one_block = Plan.on(Parameters("full", layers=1), store.read_header(folder)["machine"])
    keys = {task.identity[1] for task in schedule(["transformer"], one_block)}
    assert set(table.query("experiment == 'transformer'").point) <= keys


def test_a_run_with_verdicts_opens_whole_and_a_new_try_keeps_its_other_points(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/with-verdicts", tmp_path / "run")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert "verdicts.json" in before and loopcost.results(folder).point.nunique() == 10
    with writing(folder) as writer:
        writer.replace(store.read_points(folder)[0])
    assert {name: (folder / name).read_bytes() for name in before} == before
