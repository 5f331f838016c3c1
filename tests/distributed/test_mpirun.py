from benchmarks import ranks
from benchmarks.library import BUILD_DIR


def test_open_mpis_variables_make_one_job():
    lm = [BUILD_DIR / "bin" / "train_lm", "--layers", 1, "--width", 32, "--steps", 2]
    lm += ["--sample", 0, "--threads", 1, "--device", "cpu", "--timeout", 120, "--json"]
    mpirun = {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}
    unset = {"WORLD_SIZE": "", "MASTER_ADDR": ""}
    result = ranks.result(2, lm, rank_variable="OMPI_COMM_WORLD_RANK", **mpirun, **unset)
    assert result["world_size"] == 2
