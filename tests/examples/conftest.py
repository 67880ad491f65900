import shutil
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def demo(built_once):
    command = [sys.executable, "-m", "hsvt_deploy", "demo", "--out"]
    return built_once("demo", lambda out: subprocess.run([*command, out], check=True))


@pytest.fixture
def after_demo(demo, tmp_path, monkeypatch):
    """Work in a folder in which `hsvt demo` has run."""
    shutil.copytree(demo, tmp_path / "demo")
    monkeypatch.chdir(tmp_path)
    return tmp_path
