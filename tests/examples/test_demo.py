import hsvt_deploy
from hsvt_deploy.sims.lava.compat import is_installed


def test_the_demo_finds_both_classes_in_every_run(demo):
    report = hsvt_deploy.read_report(demo)
    assert list(report.runs) == ["reference", "onnx", "native", "norse", *["lava-dl"] * is_installed("lava-dl")]
    assert report.passed
    assert all(min(run.map_by_class[0], run.map_by_class[1]) >= 0.5 for run in report.runs.values())
    assert (demo / "report.html").is_file()
