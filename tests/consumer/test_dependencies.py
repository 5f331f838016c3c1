"""Hearth's private dependencies reach neither a user's compiler nor hearth::ops."""

import re
import subprocess
import sys

import pytest

from benchmarks.library import BUILD_DIR, ROOT

PRIVATE_HEADER = re.compile(
    r"(fmt|spdlog|nlohmann|CLI|boost|unicode|fast_float)/|(hwloc|zlib|zstd)\b"
)
PRIVATE_LIBRARY = re.compile(
    r"lib(fmt|spdlog|hwloc|z|zstd|icu.*|hearth|hearth_data|hearth_models)\.so"
)
INCLUDE_PATH = [ROOT / "include", ROOT / "src", ROOT / "kernels"]


def private_headers(*folders):
    """Those that the folders' files include, directly or through any of Hearth's own."""
    waiting = [file for folder in folders for file in (ROOT / folder).rglob("*.*")]
    waiting = [file for file in waiting if file.suffix in (".cpp", ".hpp", ".cu", ".cuh")]
    assert waiting
    seen, found = set(waiting), {}
    while waiting:
        file = waiting.pop()
        for name in re.findall(r'^\s*#\s*include\s*[<"](.+?)[>"]', file.read_text(), re.MULTILINE):
            places = [(folder / name).resolve() for folder in (file.parent, *INCLUDE_PATH)]
            own = {place for place in places if place.is_file()}
            waiting += own - seen
            seen |= own
            if not own and PRIVATE_HEADER.match(name):
                found[name] = file
    return found


def private_libraries(library):
    if sys.platform != "linux":
        pytest.skip("it reads ELF files")
    dynamic = subprocess.check_output(["readelf", "-d", BUILD_DIR / "lib" / library], text=True)
    return set(PRIVATE_LIBRARY.findall("".join(re.findall(r"NEEDED.*", dynamic))))


def test_the_searches_find_what_the_runtime_uses():
    assert {"fmt/format.h", "nlohmann/json.hpp"} <= set(private_headers("src/train"))
    assert {"hwloc", "z"} <= private_libraries("libhearth.so")


def test_public_headers_include_none():
    assert private_headers("include") == {}


def test_the_ops_include_and_link_none():
    assert private_headers("src/ops", "kernels") == {}
    assert private_libraries("libhearth_ops.so") == set()


def test_the_installed_targets_pass_on_only_libtorch():
    (targets,) = BUILD_DIR.glob("CMakeFiles/Export/*/hearthTargets.cmake")
    linked = ";".join(re.findall(r'INTERFACE_LINK_LIBRARIES "(.*)"', targets.read_text()))
    assert set(linked.split(";")) == {"hearth::torch", "hearth::ops", "hearth::hearth"}


def test_every_module_is_exported_so_that_casts_work_across_libraries_on_a_mac():
    headers = "".join(file.read_text() for file in (ROOT / "include").rglob("*.hpp"))
    modules = re.findall(r"^(?:class|struct) (HEARTH_API )?(\w+Impl)\s+:", headers, re.MULTILINE)
    assert len(modules) > 10
    assert [name for exported, name in modules if not exported] == []
