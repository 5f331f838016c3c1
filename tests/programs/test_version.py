import re

from benchmarks.library import BUILD_DIR


def test_the_command_and_the_package_have_one_version(programs):
    printed = programs.run("hearth", "--version").stdout.strip()
    assert re.fullmatch(r"\d+\.\d+\.\d+", printed)
    package = (BUILD_DIR / "hearthConfigVersion.cmake").read_text()
    assert f'set(PACKAGE_VERSION "{printed}")' in package
