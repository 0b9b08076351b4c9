"""Errors and interrupts print one line, and leave no partial output."""

import os
import signal
from pathlib import Path
from unittest.mock import Mock

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

from tests.support.cli import list_files, run_cli, write_grey_png

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("in.png in.png", "in.png exists. Pass --overwrite"),
        ("in.png out.png --float", "PNG cannot hold"),
        ("in.png out.bmp", "no known format"),
        ("in.png missing/out.png", "missing does not exist"),
        ("in.png out.png --compare in.png --overwrite", "a .png other than the input and output"),
        ("in.png out.png --model nothing.npz", "no model file"),
        ("in.png out.png --model in.png", "not a tvarray model"),
        ("in.png out.png --axes ZYX", "--axes must give"),
        ("in.png out.png --spacing 1", "--spacing must give"),
        ("in.png out.png --spacing 0,1", "a step above 0"),
        ("in.png out.png --model filters-colour", "Use a grey model"),
        (". stack.tif", "OUTPUT must be a directory"),
        ("in.png out.png --sigma nan", "sigma must be a finite number"),
    ],
)
def test_invalid_arguments_print_one_line_and_keep_input(tmp_path, command, message):
    pixels = write_grey_png("in.png")
    output = run_cli(f"denoise {command}", 1)
    assert message in output.splitlines()[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["in.png"]
    assert_array_equal(imagecodecs.imread("in.png"), pixels)


@pytest.mark.parametrize(
    ("error", "exit_code", "message"),
    [
        (OSError(28, "No space left on device"), 1, "out.png: No space"),
        (KeyboardInterrupt, 130, "Interrupted"),
    ],
)
def test_failed_write_leaves_no_file(tmp_path, monkeypatch, error, exit_code, message):
    def raise_error(_):
        raise error

    write_grey_png("in.png")
    monkeypatch.setattr("os.fsync", raise_error)
    assert message in run_cli("denoise in.png out.png --weight 5", exit_code)
    assert [path.name for path in tmp_path.iterdir()] == ["in.png"]


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="requires POSIX")
def test_sighup_and_symlink_loop_print_one_line(monkeypatch):
    write_grey_png("in.png")
    Path("loop.png").symlink_to("loop.png")
    for command in ("in.png loop.png", "loop.png out.png"):
        assert "symbolic links" in run_cli(f"denoise {command}", 1)
    monkeypatch.setattr("os.fsync", lambda _: os.kill(os.getpid(), signal.SIGHUP))
    assert "Interrupted" in run_cli("denoise in.png out.png --weight 5", 130)
    assert list_files() == ["in.png"]


def test_decoder_memory_error_prints_one_line(monkeypatch):
    write_grey_png("in.png")
    monkeypatch.setattr(imagecodecs, "png_decode", Mock(side_effect=MemoryError))
    assert "Error: Out of memory" in run_cli("denoise in.png out.png", 1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate tv nan --sigma 5", "a.tif has NaN"),
        ("evaluate tv clean --sigma nan", "--sigma must be a finite number"),
        ("train filters nan model.npz --sigma 5", "a.tif has NaN"),
        ("train filters clean model.npz --noisy small", "a.tif is YX 8×8"),
        ("train weights clean clean/a.tif --sigma 5 --overwrite", "has an image extension"),
        ("info tv --picture clean/a.tif --overwrite", "must name a .png"),
    ],
)
def test_invalid_dataset_or_output_name_is_reported(tmp_path, command, message):
    for name, value, side in [("clean", 1, 9), ("nan", np.nan, 9), ("small", 1, 8)]:
        (tmp_path / name).mkdir()
        tifffile.imwrite(f"{name}/a.tif", np.full((side, side), value, np.float32))
    assert message in run_cli(command, 1)
