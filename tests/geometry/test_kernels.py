"""The compiled kernels against the LAPACK path that they replace."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from manifold_milvus import SPD, Grassmann, InvalidPointError
from manifold_milvus.kernels import compiled, dispatch
from manifold_milvus.testing import random_points
from tests import oracles
from tests.geometry.test_oracles import exact_spd_distance


@pytest.fixture
def both(monkeypatch):
    def run(work):
        with monkeypatch.context() as patch:
            patch.setattr(dispatch, "suits", lambda *_, **__: False)
            lapack = work()
        return work(), lapack

    return run


def structured(n):
    """Matrices on which lock-step sweeps could stall: repeated, split and zero eigenvalues."""
    steps = np.arange(1.0, n + 1)
    ring = 3 * np.eye(n) + np.roll(np.eye(n), 1, 0) + np.roll(np.eye(n), -1, 0)
    halves = np.where((steps[:, None] > n / 2) == (steps > n / 2), 1.0, 0) + np.eye(n)
    return np.array([np.eye(n), 2 * np.eye(n), np.diag(steps), np.eye(n) + 1, ring, halves])


@pytest.mark.parametrize("n", [1, 2, 3, 5, 24, 48, 116])
def test_spd_kernels_agree_with_lapack(both, n):
    points = np.concatenate([structured(n), oracles.covariances(31, n)])
    manifold = SPD(n=n)
    for work in (
        lambda: manifold.distance(points[[0, 4, 10], None], points),
        lambda: manifold.distance(points, points[::-1]),
        lambda: manifold.log(points[0], points),
        lambda: manifold.log(points[9], points),
    ):
        np.testing.assert_allclose(*both(work), rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("n", [1, 2, 3, 5, 24, 48, 116])
def test_the_kernels_themselves_give_the_answers(n):
    """Their callers redo whatever comes back as NaN, which would hide a broken one."""
    points = np.concatenate([structured(n), oracles.covariances(31, n)])
    rows, distances, values = np.arange(37), np.empty(37), np.empty((37, n))
    pairs = points, rows, points, rows[::-1]
    dispatch.run(compiled.relative_log_norms, 37, 0, *pairs, 1e5, out=(distances, values))
    expected = np.diag(oracles.spd(points, points[::-1]))
    np.testing.assert_allclose(distances, expected, rtol=1e-10, atol=1e-11)
    dispatch.run(compiled.eigh, 37, 0, points, out=(values, np.empty((37, n, n))))
    np.testing.assert_allclose(np.sort(values), np.linalg.eigvalsh(points), rtol=1e-10)


@pytest.mark.parametrize(("n", "k"), [(2, 1), (68, 2), (9, 7), (300, 5)])
def test_principal_angles_agree_with_lapack(both, n, k, rng):
    x = rng.normal(size=(37, n, k))
    y = x + np.logspace(-5, 2, 37)[:, None, None] * rng.normal(size=x.shape)
    np.testing.assert_allclose(*both(lambda: Grassmann(n=n, k=k).distance(x, y)), rtol=1e-10)


@pytest.mark.parametrize("condition", [1e4, 1e8, 1e11])
@pytest.mark.parametrize("related", [True, False])
def test_kernels_are_no_less_accurate_on_ill_conditioned_input(both, condition, related, rng):
    bases = np.linalg.qr(rng.normal(size=(2, 24, 5, 5))).Q
    spectra = np.geomspace(1, 1 / condition, 5) * rng.uniform(1, 2, (2, 24, 1, 5))
    bases = bases[[0, 0]] if related else bases
    x, y = (bases * spectra) @ np.swapaxes(bases, -1, -2)
    x, y = (x + np.swapaxes(x, -1, -2)) / 2, (y + np.swapaxes(y, -1, -2)) / 2
    exact = np.array([exact_spd_distance(a, b) for a, b in zip(x, y, strict=True)])
    compiled, lapack = (
        np.abs(found / exact - 1).mean() for found in both(lambda: SPD(n=5).distance(x, y))
    )
    assert compiled <= 2 * lapack + 1e-15  # both are rounding noise, which varies by this much
    assert compiled < 1e-16 * condition


def test_scales_that_overflow_a_kernel_go_to_lapack(both):
    points = oracles.covariances(20)
    expected = SPD(n=3).distance(1e-90 * points[0], 1e90 * points[1])
    for found in both(lambda: SPD(n=3).distance(1e-90 * points[0], 1e90 * points)):
        assert found[1] == pytest.approx(expected)
    np.testing.assert_allclose(
        *both(lambda: SPD(n=3).log(1e-90 * points[0], 1e90 * points)), atol=1e-9
    )


@pytest.mark.parametrize(
    "bad", [np.ones((3, 3)), -np.eye(3), np.triu(np.ones((3, 3))), 1e-120 * np.eye(3)]
)
def test_the_compiled_screen_lets_no_bad_row_through(both, bad):
    points = oracles.covariances(37)
    points[35] = bad

    def first_bad_row():
        with pytest.raises(InvalidPointError) as refusal:
            SPD(n=3).validate(points)
        return refusal.value.index

    assert both(first_bad_row) == (35, 35)


def run_python(program, *arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_help_never_imports_numba():
    program = """
import sys
from manifold_milvus import cli
cli.main(["--help"])
assert "numba" not in sys.modules
"""
    assert "import" in run_python(program)


@pytest.mark.parametrize("manifold", [SPD(n=5), SPD(n=24), Grassmann(n=9, k=4)], ids=repr)
def test_a_distance_is_the_same_to_the_bit_alone_and_in_any_batch(manifold):
    points = random_points(manifold, 40)
    alone = [manifold.distance(points[0], point) for point in points]
    assert manifold.distance(points[0], points).tolist() == alone
    assert manifold.distance(points[0], points[::-3]).tolist() == alone[::-3]


def test_kernels_work_where_no_cache_can_be_written():
    program = """
import numpy as np
from manifold_milvus.kernels import compiled
print(compiled.all_symmetric(np.ones((1, 2, 2))), compiled.all_symmetric.stats.cache_path)
"""
    settings = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": "/dev/null/x",
    }
    assert run_python(program, **settings) == "True None\n"


def test_threads_may_make_the_first_call_of_a_kernel_at_once():
    kernel = numba.njit(nogil=True)(lambda values: values.sum())
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: dispatch.call(kernel, np.ones(3)), range(8))) == {3}
