"""The contents of the built wheel."""

import shutil
import subprocess
import sys
import zipfile

from tests.fixtures.paths import REPOSITORY_ROOT

# These are at the top of the repository, but install as subpackages of splatwear.
FRAMEWORK_DIRECTORIES = ("callbacks", "configs", "datamodules", "lightning_modules", "model_zoo")


def test_wheel_contains_all_sources_configs_and_weights_in_one_package(tmp_path):
    source_directory = tmp_path / "source"
    for name in ("splatwear", *FRAMEWORK_DIRECTORIES):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(REPOSITORY_ROOT / name, source_directory / name, symlinks=True, ignore=ignore)
    source_files = [path.relative_to(source_directory) for path in source_directory.rglob("*") if path.is_file()]
    expected = {"splatwear/" + path.as_posix().removeprefix("splatwear/") for path in source_files}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / name, source_directory)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source_directory], check=True)
    (wheel_path,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        actual = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert "splatwear/model_zoo/weights/compact.safetensors" in expected
    assert actual == expected
