import re

import pytest
from matplotlib.image import imread
from PIL import Image
from typer.testing import CliRunner

from tests.support.gpus import simulate_gpus
from tests.support.processes import start_python, wait_for_output
from vicinal.cli.app import app

MAIN = "import runpy; runpy.run_module('vicinal', run_name='__main__')"


def test_info():
    stdout = CliRunner().invoke(app, ["info"]).output
    for pattern in (
        r"numba +\d",
        r"vector width +\d+ bits",
        r"threads +\d",
        "back ends +cpu, reference",
        "cache directory +.*vicinal",
    ):
        assert re.search(pattern, stdout)


def test_info_says_why_a_gpu_has_no_triton_kernels(monkeypatch, tmp_path):
    with simulate_gpus(monkeypatch, tmp_path, [(9, 0), (7, 5)]):
        stdout = CliRunner().invoke(app, ["info"]).output
    assert re.search('cuda:0 +GPU 0: "triton" back end', stdout) and "no triton" not in stdout
    assert re.search(r'cuda:1 +GPU 1: "torch" back end, since .*capability 8.0 or later, and cuda:1 has 7.5', stdout)
    with simulate_gpus(monkeypatch, tmp_path, [(9, 0)]):
        (tmp_path / "gcc").unlink()
        stdout = CliRunner().invoke(app, ["info"]).output
    assert re.search("no triton +Triton needs a C compiler", stdout)
    assert re.search('cuda:0 +GPU 0: "torch" back end, since Triton needs a C compiler', stdout)


def test_demo_outperforms_the_median_filter_without_a_framework(tmp_path):
    code = f"""
import sys, warnings
from vicinal.cli.app import app
warnings.resetwarnings()
app(["demo", "--steps", "600", "--out", {str(tmp_path / "new")!r}], standalone_mode=False)
assert "torch" not in sys.modules
"""
    stdout = wait_for_output(start_python(code))
    median, network = (
        float(re.search(rf"{name}.* ([\d.]+) dB", stdout)[1]) for name in ("median filter", "trained network")
    )
    assert network > median + 1 and "343,274 points" in stdout
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["demo.png"]
    assert imread(tmp_path / "new" / "demo.png").std() > 0.1


def test_demo_overwrites_only_files_that_it_generated(tmp_path):
    target, arguments = tmp_path / "demo.png", ["demo", "--steps", "1", "--out", str(tmp_path)]
    Image.new("L", (2, 2)).save(target)
    assert "pass --overwrite" in str(CliRunner().invoke(app, arguments).exception)
    assert imread(target).shape == (2, 2)
    assert CliRunner().invoke(app, [*arguments, "--overwrite"]).exit_code == 0
    assert CliRunner().invoke(app, arguments).exit_code == 0


def test_invalid_output_directory_is_reported_before_training(tmp_path):
    (tmp_path / "file").write_text("kept")
    process = start_python(f"import sys; sys.argv[1:] = ['demo', '--out', {str(tmp_path / 'file')!r}]; {MAIN}")
    stdout, stderr = process.communicate()
    assert process.returncode == 1 and not stdout and re.fullmatch("vicinal: .*File exists.*\n", stderr)
    assert (tmp_path / "file").read_text() == "kept"


@pytest.mark.parametrize(
    ("missing_module", "statement", "extra"),
    [("typer", MAIN, "cli"), ("matplotlib", MAIN, "cli"), ("torch", "import vicinal.nn", "torch")],
)
def test_missing_extra_gives_the_install_command(missing_module, statement, extra):
    code = f"import sys; sys.modules[{missing_module!r}] = None; sys.argv[1:] = ['demo']; {statement}"
    assert f'pip install "vicinal[{extra}]"' in start_python(code).communicate()[1]


def test_command_names_its_required_extra():
    code = f"import sys; sys.modules['torch'] = None; sys.argv[1:] = ['train', 'a.las', '--out', 'm']; {MAIN}"
    assert 'pip install "vicinal[points]"' in start_python(code).communicate()[1]
