"""Runs with several inputs, and their reports."""

import csv
import json
import threading
from pathlib import Path

import imagecodecs
import pytest
import tifffile
from numpy.testing import assert_array_equal

import tvarray as tva
from tests.support import requirements, vendor_files
from tests.support.cli import list_files, run_cli, write_grey_png
from tests.support.ome_files import OME_STACK, write_ome_set
from tvarray.io import dispatch

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.fixture
def input_tree(temporary_working_directory):
    Path("in/nested").mkdir(parents=True)
    for seed, name in enumerate(["in/a.png", "in/b.png", "in/nested/a.png"]):
        write_grey_png(name, seed)


@pytest.mark.usefixtures("input_tree")
def test_outputs_mirror_input_tree():
    run_cli("denoise in in/out --recursive --weight 5")
    assert list_files("in/out") == ["a.png", "b.png", "nested/a.png"]
    for name in list_files("in/out"):
        expected = tva.denoise_tv(imagecodecs.imread(f"in/{name}"), 5)
        assert abs(imagecodecs.imread(f"in/out/{name}") - expected).max() <= 0.5
    assert run_cli("denoise in in/out --recursive --weight 5 --skip-existing").count("skipped") == 3
    run_cli("denoise in/b.png in/nested two --weight 5")
    assert list_files("two") == ["b.png", "nested/a.png"]


@pytest.mark.usefixtures("input_tree")
def test_colliding_outputs_are_rejected():
    before = list_files()
    assert "would overwrite" in run_cli("denoise in/a.png in/nested/a.png out --overwrite", 1)
    assert "must be a directory" in run_cli(
        "denoise in/a.png in/b.png in/nested/a.png --overwrite", 1
    )
    assert list_files() == before


@pytest.mark.parametrize("kind", ["each", "master", "companion"])
def test_multi_file_dataset_is_written_once(kind):
    Path("set").mkdir()
    write_ome_set(kind, "set")
    for option in ("", "--skip-existing"):
        run_cli(f"denoise set out --weight 0 {option}")
        assert list_files("out") == ["c0.ome.tif"]
    assert_array_equal(tifffile.imread("out/c0.ome.tif"), OME_STACK)


def test_output_directory_gets_one_file_per_series():
    requirements.require_module("liffile")
    vendor_files.write_lif(Path("a.lif"), {"first": OME_STACK, "second": OME_STACK + 1})
    assert "0 is first, 1 is second" in run_cli("denoise a.lif a.tif", 1)
    run_cli("denoise a.lif a.tif --series second --weight 0")
    run_cli("denoise a.lif out/ --weight 0")
    assert list_files("out") == ["a-series0.ome.tif", "a-series1.ome.tif"]
    for name in ("a.tif", "out/a-series1.ome.tif"):
        assert_array_equal(tifffile.imread(name), OME_STACK + 1)


@pytest.mark.usefixtures("input_tree")
def test_writes_overlap_processing(monkeypatch):
    """The write of a.png blocks until the write of b.png starts."""
    second_started, write = threading.Event(), dispatch.write_image

    def write_after_second(path, *args):
        if path.name == "b.png":
            second_started.set()
        assert second_started.wait(20)
        return write(path, *args)

    monkeypatch.setattr("tvarray.io.output.write_image", write_after_second)
    run_cli("denoise in out --weight 5")
    assert list_files("out") == ["a.png", "b.png"]


def test_batch_continues_after_corrupt_file_and_resumes(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a.png", "c.PNG"):
        write_grey_png(f"in/{name}")
    for name in ("b\n\x1b.png", "._a.png", "notes.txt"):
        (tmp_path / "in" / name).write_text("not an image")
    (tmp_path / "in" / "directory.tif").mkdir()
    output = run_cli("denoise in out --weight 5", 1)
    assert "1 of 3 files failed" in output
    assert r"b\n\x1b.png" in output
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.png", "c.PNG"]
    write_grey_png("in/b\n\x1b.png")
    assert run_cli("denoise in out --weight 5 --skip-existing").count("skipped") == 2


@pytest.mark.usefixtures("input_tree")
def test_report_records_outcomes_and_merges_on_retry():
    Path("in/c.png").write_text("not an image")
    run_cli("denoise in out --model filters-small --report run.json", 1)
    first, _, failed = json.loads(Path("run.json").read_text())["files"]
    assert (first["outcome"], first["output"]) == ("done", str(Path("out/a.png")))
    assert first["noise"]["sigma"] == pytest.approx(15, rel=0.15)
    assert first["assessment"]["is_worse_than_input"] is False
    assert (failed["outcome"], "truncated" in failed["error"]) == ("failed", True)
    assert "run.json exists" in run_cli("denoise in other --report run.json", 1)
    write_grey_png("in/c.png")
    run_cli("denoise in out --weight 5 --report run.json --skip-existing")
    first_after_retry, _, retried = json.loads(Path("run.json").read_text())["files"]
    assert (first_after_retry, retried["settings"]) == (first, {"weight": 5})


def test_csv_report_escapes_formula_prefix():
    write_grey_png("=1+1,\n.png")
    run_cli(["denoise", "=1+1,\n.png", "out.png", "--sigma", "15", "--report", "run.csv"])
    with Path("run.csv").open(newline="") as stream:
        (row,) = csv.DictReader(stream)
    assert (row["input"], row["sigma"], row["outcome"]) == ("'=1+1,\n.png", "15.0", "done")


@pytest.mark.usefixtures("input_tree")
@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8-sig", ","), ("cp1252", ";")])
def test_csv_report_keeps_spreadsheet_edits(encoding, delimiter):
    Path("in/c.png").write_text("not an image")
    run_cli("denoise in out --weight 5 --report run.csv", 1)
    with Path("run.csv").open(newline="", encoding="utf-8") as stream:
        rows = [[*row, note] for row, note in zip(csv.reader(stream), "Nµbc", strict=True)]
    with Path("run.csv").open("w", newline="", encoding=encoding) as stream:
        csv.writer(stream, delimiter=delimiter).writerows(rows)
    write_grey_png("in/c.png")
    run_cli("denoise in out --weight 5 --report run.csv --skip-existing")
    with Path("run.csv").open(newline="", encoding="utf-8-sig") as stream:
        *kept, retried = csv.reader(stream, delimiter=delimiter)
    assert (kept, retried[3], retried[-1]) == (rows[:3], "done", "c")


@pytest.mark.usefixtures("input_tree")
def test_recursive_follows_directory_links_once():
    Path("elsewhere").mkdir()
    write_grey_png("elsewhere/c.png")
    for name, target in {"linked": "../elsewhere", "cycle": "..", "again": "nested"}.items():
        Path("in", name).symlink_to(target)
    output = run_cli("denoise in out --recursive --weight 5")
    assert list_files("out") == ["a.png", "b.png", "linked/c.png", "nested/a.png"]
    assert all(f"{name}: skipped" in output for name in ("cycle", "again"))
