from benchmarks import ranks
from benchmarks.library import BUILD_DIR


def expect_passes(size, names, count, folder):
    command = [BUILD_DIR / "bin" / "hearth_tests", f"--gtest_filter=RankState.{names}"]
    for out, _ in ranks.outputs(size, command, HEARTH_TEST_FOLDER=folder):
        assert f"[  PASSED  ] {count} test" in out


def test_each_ranks_state_on_three_ranks_and_then_on_fewer_and_more(tmp_path):
    expect_passes(3, "*", 4, tmp_path)
    for size in (2, 4):
        expect_passes(size, "NamesAnotherNumberOfRanks", 1, tmp_path)
