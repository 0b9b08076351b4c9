import io
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tvarray as tva
from tests.support.requirements import RELEASED_MODELS
from tests.support.samples import add_noise, compute_rms
from tvarray.models.pretrained.loading import MODEL_READERS
from tvarray.models.serialisation import FORMAT_VERSION


def load_released_result(path):
    with np.load(RELEASED_MODELS / "results.npz") as results:
        image, expected = results["noisy"], results[path.stem]
    if "stack" in path.stem:
        image = np.stack([np.roll(image, shift) for shift in range(5)])
    return image, expected


@pytest.mark.parametrize(
    "path", sorted(RELEASED_MODELS.glob("v*-*.npz")), ids=lambda path: path.stem
)
def test_released_file_reproduces_result_and_round_trips(path, tmp_path):
    image, expected = load_released_result(path)
    model = tva.load_model(path)
    result = tva.denoise(image, sigma=20, model=model)
    if isinstance(model, tva.WeightModel):  # Two solvers agree only within their tolerance.
        assert compute_rms(result - expected) < 0.01 * compute_rms(image - expected)
    else:
        assert_allclose(result, expected, atol=0.1)
    model.save(tmp_path / "no extension")
    with np.load(path) as before, np.load(tmp_path / "no extension") as after:
        old, new = (json.loads(str(file["header"])) for file in (before, after))
        assert old | {"version": FORMAT_VERSION} == new
        migrated = {"stride", "planes"} if isinstance(model, tva.FilterModel) else set()
        assert set(after) == set(before) | migrated
        for name in set(before) - {"header"}:
            assert_array_equal(before[name], after[name])
    saved = tva.load_model(tmp_path / "no extension")
    assert_array_equal(tva.denoise(image, sigma=20, model=saved), result)


def make_xfail_case(name, difference):
    reason = f"The maximum difference is {difference}; the limit is 0.1."
    return pytest.param(
        name, marks=pytest.mark.xfail(strict=True, raises=AssertionError, reason=reason)
    )


@pytest.mark.parametrize(
    "name",
    [
        "v1-automatic",
        make_xfail_case("v1-constant", 0.21),
        make_xfail_case("v1-local", 0.15),
        make_xfail_case("v1-quadratic", 0.21),
    ],
)
def test_released_weight_model_reproduces_each_pixel(name):
    path = RELEASED_MODELS / f"{name}.npz"
    image, expected = load_released_result(path)
    assert_allclose(tva.denoise(image, sigma=20, model=path), expected, atol=0.1)


def test_released_files_cover_all_kinds():
    assert {path.stem.split("-")[1] for path in RELEASED_MODELS.glob("v*")} == set(MODEL_READERS)


def test_info_preserves_special_characters(tmp_path):
    note = 'µ "quoted"\n{braces}\0'
    replace(tva.load_model("local-tv"), info={"note": note}).save(tmp_path / "m.npz")
    assert tva.load_model(tmp_path / "m.npz").info == {"note": note}


def test_failed_save_preserves_existing_file(tmp_path, monkeypatch):
    def write_partially(stream, **_):
        stream.write(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "m.npz").write_bytes(b"old")
    monkeypatch.setattr(np, "savez", write_partially)
    with pytest.raises(OSError, match="No space"):
        tva.load_model("local-tv").save(tmp_path / "m.npz")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_load_detects_bit_flips_and_truncation(tmp_path, rng):
    content = (RELEASED_MODELS / "v1-untied.npz").read_bytes()
    expected, rejected_count = tva.load_model(RELEASED_MODELS / "v1-untied.npz"), 0
    for index in rng.integers(len(content), size=300):
        flipped = content[:index] + bytes([content[index] ^ 1 << index % 8]) + content[index + 1 :]
        (tmp_path / "m.npz").write_bytes(flipped if index % 3 else content[:index])
        try:
            model = tva.load_model(tmp_path / "m.npz")
        except tva.ModelFileError:
            rejected_count += 1
        else:  # The bit was in a timestamp or in padding.
            for name, array in (expected.arrays | expected.history).items():
                assert_array_equal((model.arrays | model.history)[name], array)
    assert rejected_count > 200


@pytest.mark.parametrize(
    ("header", "arrays", "message"),
    [
        ({"format": "other"}, {}, "not a tvarray model"),
        ({"version": 3}, {}, "version 3.*Upgrade"),
        ({"version": 2}, {}, "'stride' is missing"),
        ({"version": 2}, {"stride": 2.0, "planes": 1.0}, "cannot have stride=2"),
        ({"kind": "deep"}, {}, "kind 'deep'"),
        ({"kind": "gated"}, {}, "'spread' is missing"),
        ({}, {"threshold": np.ones(3)}, "threshold must have shape"),
        ({}, {"analysis": np.full((1,) * 5, np.nan)}, "finite"),
        ({}, {"analysis": np.array([print])}, "allow_pickle"),
    ],
)
def test_load_rejects_invalid_content(tmp_path, header, arrays, message):
    with np.load(RELEASED_MODELS / "v1-untied.npz") as file:
        text = json.dumps(json.loads(str(file["header"])) | header)
        np.savez(tmp_path / "m.npz", **dict(file) | arrays | {"header": text})
    with pytest.raises(tva.ModelFileError, match=message):
        tva.load_model(tmp_path / "m.npz")


def test_load_rejects_oversized_archive(tmp_path, monkeypatch):
    monkeypatch.setattr("tvarray.models.serialisation.MAX_UNPACKED_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "m.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.npy", bytes(2000))
    with pytest.raises(tva.ModelFileError, match="limit of 1,000 bytes"):
        tva.load_model(tmp_path / "m.npz")


def test_unknown_name_error_lists_pretrained_models():
    with pytest.raises(FileNotFoundError, match="filters-small"):
        tva.load_model("filters-medium")
    with pytest.raises(TypeError, match="a model, a path"):
        tva.load_model(io.BytesIO())


def test_is_adapted_selects_wrappers_and_survives_saving(tmp_path):
    image, model = add_noise(np.zeros((64, 64)), 1), tva.load_model("filters-small")
    plain = tva.denoise(image, sigma=1, model=model)
    annotated = replace(model, info={"adapted": "results"})
    assert_array_equal(tva.denoise(image, sigma=1, model=annotated), plain)
    adapted = replace(model, is_adapted=True)
    expected = tva.denoise(image, sigma=1, model=adapted)
    assert compute_rms(expected - plain) > 0.001
    for saved in (adapted, annotated):
        saved.save(tmp_path / "m.npz")
        assert_array_equal(tva.denoise(image, sigma=1, model=tmp_path / "m.npz"), expected)


def test_model_with_non_finite_weights_replaces_nothing(tmp_path):
    (path := tmp_path / "model.npz").write_bytes(b"previous")
    model = tva.load_model(RELEASED_MODELS / "v1-tied.npz")
    network = replace(model.network, threshold=np.nan * model.network.threshold)
    with pytest.raises(ValueError, match="threshold is not finite"):
        replace(model, network=network).save(path)
    assert path.read_bytes() == b"previous"
