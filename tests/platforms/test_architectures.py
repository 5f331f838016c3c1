"""The default GPU architectures and the check of CUDA's version, with fake tools."""

import shutil
import subprocess

import pytest

from benchmarks.library import ROOT

CUDA_13 = [75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121]
CUDA_12_6 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90]
AMD_DEFAULTS = "gfx90a;gfx942;gfx1030;gfx1100;gfx1201"


@pytest.fixture
def cmake(tmp_path):
    """Runs the commands where `tools` are all the programs, and each prints its words."""

    def run(commands, **tools):
        for name, words in tools.items():
            tool = tmp_path / name.replace("nvidia_smi", "nvidia-smi")
            tool.write_text("#!/bin/sh\n" + "".join(f"echo '{word}'\n" for word in words))
            tool.chmod(0o755)
        script = tmp_path / "script.cmake"
        script.write_text(f"""cmake_minimum_required(VERSION 3.25)
            set(HEARTH_GPU_ARCHITECTURES "" CACHE STRING "")
            set(CMAKE_CUDA_COMPILER "{tmp_path}/nvcc")
            include("{ROOT}/cmake/HearthArchitectures.cmake")
            {commands}
            message(STATUS "${{HEARTH_GPU_ARCHITECTURES}}")""")
        command = [shutil.which("cmake"), "-P", script]
        done = subprocess.run(
            command, env={"PATH": str(tmp_path)}, capture_output=True, text=True, check=True
        )
        return done.stdout.removeprefix("-- ").strip(), " ".join(done.stderr.split())

    return run


@pytest.mark.parametrize(
    ("known", "cards", "expected"),
    [
        (CUDA_13, [], "75-real;80-real;90;100-real;120-real"),
        (
            CUDA_13,
            ["8.9", "12.1", "8.9", "9.0"],
            "75-real;80-real;90;100-real;120-real;89-real;121-real",
        ),
        (CUDA_12_6, ["7.0"], "75-real;80-real;90;70-real"),
        (CUDA_12_6, ["12.0"], "75-real;80-real;90"),  # It compiles the PTX.
    ],
)
def test_nvidia_defaults_hold_blackwell_and_the_cards_present(cmake, known, cards, expected):
    nvcc = [f"sm_{version}" for version in known]
    assert cmake('hearth_choose_architectures(CUDA "")', nvcc=nvcc, nvidia_smi=cards) == (
        expected,
        "",
    )


def test_a_card_that_is_too_old_for_nvcc_is_reported(cmake):
    nvcc = [f"sm_{version}" for version in CUDA_13]
    chosen, said = cmake('hearth_choose_architectures(CUDA "")', nvcc=nvcc, nvidia_smi=["6.1"])
    assert "61" not in chosen
    assert "cannot compile for this machine's sm_61 card" in said


def test_amd_defaults_hold_the_cards_present(cmake):
    choose = 'hearth_choose_architectures(HIP "")'
    assert cmake(choose)[0] == AMD_DEFAULTS
    cards = [
        "gfx000",
        "gfx950",
        "gfx1101",
        "gfx11-generic",
        "gfx1151",
        "gfx1200",
        "gfx90a",
        "gfx950",
    ]
    chosen, _ = cmake(choose, rocm_agent_enumerator=cards)
    assert chosen == f"{AMD_DEFAULTS};gfx950;gfx1101;gfx1151;gfx1200"


@pytest.mark.parametrize(
    ("backend", "known", "cards", "expected"),
    [
        ("CUDA", CUDA_13, "89;121", "89-real;121-real"),
        ("CUDA", CUDA_12_6, "121", "90"),
        ("HIP", [], "gfx1151", "gfx1151"),
    ],
)
def test_pip_builds_for_the_cards_present_alone(cmake, backend, known, cards, expected):
    choose = f'set(HEARTH_ONLY_CARDS {cards})\nhearth_choose_architectures({backend} "")'
    assert cmake(choose, nvcc=[f"sm_{version}" for version in known]) == (expected, "")


def test_a_list_that_is_given_stays_as_it_is(cmake):
    choose = "hearth_choose_architectures(HIP gfx942)"
    assert cmake(choose, rocm_agent_enumerator=["gfx1101"])[0] == "gfx942"


@pytest.mark.parametrize("runtime", ["libcudart.so.12", "libcudart-218eec4c.so.12"])
def test_a_cuda_compiler_of_another_major_version_is_reported(cmake, tmp_path, runtime):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libc10_cuda.so").write_bytes(f"\x7fELF\0libc10.so\0{runtime}\0".encode())
    check = f'hearth_check_cuda_version("${{CMAKE_CUDA_COMPILER}}" "{tmp_path}")'
    said = cmake(check, nvcc=["Cuda compilation tools, release 13.0, V13.0.88"])[1]
    assert "LibTorch is built for CUDA 12, but" in said
    assert "is of CUDA 13" in said
    assert cmake(check, nvcc=["Cuda compilation tools, release 12.8, V12.8.93"])[1] == ""
