"""``tvarray selftest`` passes on correct kernels, and names each call that differs or raises."""

import numpy as np

from tests.support.cli import run_cli


def test_selftest_passes_on_cpu_kernels():
    lines = run_cli("selftest --device cpu").splitlines()
    assert lines[0] == "Comparing the numpy backend with the portable code."
    assert [line.split()[0] for line in lines[1:]] == ["ok"] * 10


def test_selftest_reports_wrong_results_and_errors(monkeypatch):
    def return_nan(backend):
        return np.full(3, 0 if backend == "portable" else np.nan)

    def add_offset(backend):
        return np.full(3, 0 if backend == "portable" else 0.1)

    def raise_error(backend):
        raise RuntimeError(f"no {backend} driver")

    checks = {call.__name__: (call, 0.005) for call in (return_nan, raise_error, add_offset)}
    monkeypatch.setattr("tvarray.cli.commands.selftest._build_checks", lambda: checks)
    output = run_cli("selftest --device cpu", 1)
    assert "FAILED  return_nan: difference nan" in output
    assert "FAILED  raise_error: RuntimeError: no portable driver" in output
    assert "FAILED  add_offset: difference 1.0e-02, limit 0.005" in output
    assert "3 of 3 checks failed." in output
