"""The manual's examples, the public names and the public docstrings."""

import re
from pathlib import Path

import pytest

import tvarray as tva
from tests.support import requirements

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}
PUBLIC_NAMES = """
    Assessment Backend BackendUnavailableError ConvergenceWarning DeconvolutionDiagnostics
    DivergenceWarning FilterModel Model ModelFileError Noise Picture Progress Solution WeightModel
    adapt assess backends deconvolve denoise denoise_tv divergence estimate_noise gradient inpaint
    load_model psf psf_from_beads read restore solve_tv total_variation train_filters train_weights
    write
"""
PUBLIC_METHODS = ["Model.__call__", "Model.save", "FilterModel.apply", "WeightModel.predict"]
PUBLIC_METHODS += ["FilterModel.to_torch", "FilterModel.from_torch"]


@pytest.mark.parametrize("page", EXAMPLES)
def test_manual_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page == "other-tools.md":
        requirements.require_deepinv()
    exec("\n".join(EXAMPLES[page]), {})


def test_public_names_are_unchanged():
    assert sorted(tva.__all__) == PUBLIC_NAMES.split()
    assert [name for name in tva.__all__ if not callable(getattr(tva, name))] == []


@pytest.mark.parametrize("name", [*tva.__all__, *PUBLIC_METHODS])
def test_public_docstring_passes_numpydoc_validation(name):
    # GL01: summary on the line after the quotes; ES01: extended summary; SA01: See Also section.
    ignored_codes = {"GL01", "ES01", "SA01"}
    if name.endswith(("Error", "Warning")):
        ignored_codes |= {"EX01", "GL02"}  # Exceptions may have a one-line docstring.
    errors = requirements.require_module("numpydoc.validate").validate(f"tvarray.{name}")["errors"]
    assert [error for error in errors if error[0] not in ignored_codes] == []


def test_api_reference_lists_all_public_names():
    listed = re.findall(r"::: .*\.(\w+)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"))
    assert set(listed) - {"records"} == set(tva.__all__)
