import os

import pytest

from benchmarks.library import DATA_DIR


def test_every_setting_has_a_reason(programs):
    report = programs.result("hearth", "info", "--device", "cpu", "--precision", "bf16")
    assert 1 <= report["settings"]["threads"] <= report["cpu"]["physical_cores"] <= os.cpu_count()
    assert (report["settings"]["device"], report["settings"]["precision"]) == ("cpu", "bf16")
    assert all(report["reasons"][name] for name in report["settings"])


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity on this system")
def test_an_affinity_of_one_gives_one_thread(programs):
    def pin():
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])

    assert programs.result("hearth", "info", preexec_fn=pin)["settings"]["threads"] == 1


def test_pinned_openmp_threads_keep_all_cores(programs):
    pinned = programs.result("hearth", "info", env=os.environ | {"OMP_PROC_BIND": "true"})
    assert pinned["settings"]["threads"] == programs.result("hearth", "info")["settings"]["threads"]


@pytest.mark.skipif(not (DATA_DIR / "hwloc").is_dir(), reason="no data; set HEARTH_DATA_DIR")
def test_a_topology_file_replaces_this_host(programs):
    file = DATA_DIR / "hwloc" / "AMD-19h-Zen3-2xEpyc-7763.xml"
    report = programs.result("hearth", "info", "--topology", file)
    assert report["cpu"]["physical_cores"] == report["settings"]["threads"] == 128


def test_bad_input_is_one_line(programs, tmp_path):
    (tmp_path / "notes.xml").write_text("<notes/>")
    assert "notes.xml: not a" in programs.error(
        "hearth", "info", "--topology", tmp_path / "notes.xml"
    )
    assert "fp8" in programs.error("hearth", "info", "--precision", "fp8")
    assert "--colour" in programs.error("hearth", "info", "--colour")


def test_a_missing_or_mistyped_command_is_named(programs):
    assert "subcommand is required" in programs.error("hearth")
    assert "inf" in programs.error("hearth", "inf").split("; see")[0].split()
