"""`optrace run` behaves as `python` does."""

import signal

import pytest

import optrace
from support import cli, python, rows, statuses, write


def both(*args, **variables):
    plain, captured = (python(*prefix, *args, check=False, **variables) for prefix in ((), ("-m", "optrace", "run")))
    assert (captured.returncode, captured.stdout) == (plain.returncode, plain.stdout)
    assert captured.stderr.startswith(plain.stderr)
    return captured


def test_arguments_path_and_modules():
    write("site/sitecustomize.py", "import sys; sys.customised = True")
    write("app/main.py", "import sys; print(sys.argv, sys.path, __name__, sys.customised, 'numpy' in sys.modules)")
    assert "'--mode', '7', '-h', '--'" in both("app/main.py", "--mode", 7, "-h", "--", PYTHONPATH="site").stdout
    assert both("-m", "app.main", "--dir", "x", PYTHONPATH="site").returncode == 0


@pytest.mark.parametrize(
    ("program", "status"), [("exit(7)", 7), ("1 / 0", 1), ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM)]
)
def test_exit_statuses_signals_and_tracebacks(program, status):
    assert both(write("program.py", program)).returncode == status


def test_patches_reach_children_and_replay():
    write("library.py", "from os.path import join\ndef scale(x, by=2): return x * by\ndef _hidden(): pass")
    program = """
        import multiprocessing, numpy as np
        from library import scale
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.map(scale, [np.ones(2)])
            scale(np.zeros(2) + 3)
    """
    done = cli("run", "--mode", 2, "--patch", "library:*", "--patch", "absent:f", write("program.py", program))
    assert "'absent:f' matched no function" in done.stderr
    assert [row["op"] for row in rows("log")] == ["library.scale"] * 2
    assert statuses("--impl", "library") == ["pass"] * 2
    assert optrace.load()[0].record.params == {"by": 2}


def test_bad_options_stop_before_the_program_runs():
    assert "there are: torch, triton" in cli("run", "--hook", "tf", "program.py", status=2).stderr
    assert "MODULE:GLOB" in cli("run", "--patch", "scipy", "program.py", status=2).stderr


def test_code_that_nobody_here_wrote_replays_bit_for_bit():
    pytest.importorskip("scipy")
    pytest.importorskip("torch")
    program = """
        import numpy as np, torch, torch.nn.functional as F
        from scipy import ndimage, signal

        rng = np.random.default_rng(0)
        image, wave = rng.random((40, 30)), rng.random(500).astype(np.float32)
        b, a = signal.butter(4, 0.2)
        signal.filtfilt(b, a, wave), signal.lfilter(b, a, wave[::-2]), signal.welch(wave), signal.hilbert(wave)
        signal.find_peaks(wave, height=0.5), signal.convolve2d(image.T, image[:3, :3], mode="same")
        signal.resample_poly(wave, 3, 2), signal.fftconvolve(wave, wave[:9]), signal.get_window(("kaiser", 4.0), 9)
        ndimage.gaussian_filter(image, 1.5, output=np.empty_like(image)), ndimage.label(image > 0.6)
        ndimage.rotate(image, 30), ndimage.median_filter(image[::2], 3), ndimage.zoom(image, 1.3, output=np.float32)
        ndimage.center_of_mass(image), ndimage.find_objects(ndimage.label(image > 0.9)[0])
        square = image[:30]
        np.linalg.svd(image), np.linalg.eig(square), np.linalg.qr(image), np.linalg.det(square), np.linalg.inv(square.T)
        np.linalg.solve(square, image[0]), np.linalg.lstsq(image, image[:, 0]), np.linalg.norm(image, axis=0)
        np.linalg.slogdet(square), np.linalg.matrix_rank(image), np.linalg.multi_dot([image, square, image.T])
        x = torch.randn(2, 4, 9, 9).contiguous(memory_format=torch.channels_last)
        F.conv2d(x, torch.randn(3, 4, 3, 3), padding=1), F.max_pool2d(x, 2, return_indices=True), F.gelu(x.bfloat16())
        F.batch_norm(x, torch.zeros(4), torch.ones(4), training=True), F.relu(x.clone(), inplace=True)
        F.layer_norm(x, x.shape[-1:]), F.softmax(x, -1, dtype=torch.float64), F.interpolate(x, scale_factor=1.5)
        F.scaled_dot_product_attention(x, x, x, is_causal=True), F.embedding(torch.tensor([1, 0]), x[0, 0])
        F.cross_entropy(x[0, 0], torch.arange(9)), F.pad(x, (1, 2, 0, 1), "reflect"), F.linear(x, x[0, 0])
    """
    libraries = ["scipy.signal", "scipy.ndimage", "numpy.linalg", "torch.nn.functional"]
    done = cli("run", "--mode", 2, *(f"--patch={name}:*" for name in libraries), write("program.py", program))
    assert "could not" not in done.stderr
    verdicts = rows("replay", *(f"--impl={name}" for name in libraries), "--criteria", "exact", "--strict")
    assert len(verdicts) >= 40
    assert {row["status"] for row in verdicts} == {"pass"}
