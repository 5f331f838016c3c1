"""Every flag and JSON key of the programs at commit 836c9bd. More may come, and none may go."""

import json
import random
import subprocess
import sys
from datetime import date, timedelta

import pytest

from benchmarks.library import ROOT

HARDWARE = "--device cpu --precision fp32 --threads 1 --memory-fraction 0.5 --no-memory-reuse"
MARKET = "--decimal-mark point --date-order ymd"
SETTINGS = """device precision loss_scaling memory_fraction memory_budget threads interop_threads
    tf32 cudnn_benchmark onednn flash_attention channels_last deterministic mps_fallback
    memory_efficient gradient_checkpointing"""
WORKLOAD = """workload batch parameters steps step_ms samples_per_second peak_memory_bytes
    growth_bytes_per_step final_loss stable trend findings"""


def assert_keys(result, keys):
    assert set(keys.split()) <= set(result)


@pytest.fixture
def result(programs, tmp_path):
    """Runs a command line with --json, in a folder that has bars for three stocks."""
    (tmp_path / "stocks").mkdir()
    prices = random.Random(0)
    for name in "ABC":
        days = [date(2020, 1, 1) + timedelta(day) for day in range(1000)]
        rows = [f"{day},100,110,90,{prices.uniform(95, 105):.2f},1000\n" for day in days]
        (tmp_path / "stocks" / f"{name}.csv").write_text(
            "Date,Open,High,Low,Close,Volume\n" + "".join(rows)
        )
    return lambda line: programs.result(*line.split(), cwd=tmp_path)


def test_version(programs):
    assert programs.run("hearth", "--version").stdout[0].isdigit()


def test_info(result, tmp_path):
    report = result(f"hearth info {HARDWARE}")
    assert_keys(report, "cpu accelerators topology_gpus libtorch settings reasons warnings")
    assert_keys(report["settings"], SETTINGS)
    assert_keys(report["reasons"], SETTINGS)
    assert_keys(report["libtorch"], "version backend")
    assert_keys(
        report["cpu"],
        """model architecture packages numa_nodes physical_cores logical_cpus allowed_cores
        allowed_cpus core_kinds caches instruction_sets memory_bytes cgroup_cpu_limit
        cgroup_memory_limit""",
    )
    assert report["settings"]["memory_fraction"] == 0.5

    sets = 'cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"'
    (tmp_path / "one.xml").write_text(
        f"""<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
<object type="Machine" os_index="0" {sets}>
<object type="NUMANode" os_index="0" {sets} local_memory="1073741824"/>
<object type="L2Cache" {sets} cache_size="65536" depth="2" cache_type="0">
<object type="Core" os_index="0" {sets}><object type="PU" os_index="0" {sets}/></object>
</object></object></topology>"""
    )
    cpu = result("hearth info --topology one.xml")["cpu"]
    assert cpu["caches"][0].items() >= {"level": 2, "bytes": 65536, "count": 1}.items()


def test_data(result):
    summary = result(f"hearth data stocks {MARKET}")
    assert_keys(
        summary,
        """bars trades skipped_rows symbols first_time last_time first_close last_close mean_close
        close_stddev low high volume""",
    )
    assert (summary["bars"], summary["first_time"]) == (3000, "2020-01-01T00:00:00Z")


def test_bench_runs_all_seven(result):
    report = result("hearth bench --steps 2 --batch 2")
    assert_keys(report, "stable data generated_data workloads hardware")
    assert_keys(report["workloads"], "dqn ppo mamba2 tft gat attention ffn")
    assert_keys(report["workloads"]["tft"], WORKLOAD)


def test_bench_with_files(result, tmp_path):
    line = f"hearth bench tft --data stocks --symbol B --steps 2 --lr 1e-3 --seed 1 {MARKET}"
    line += f" {HARDWARE}"
    report = result(f"{line} --batch 2 --html tft.html --output out --save-baseline baseline.json")
    assert_keys(report, WORKLOAD)
    assert_keys(report["step_ms"], "median mean stddev p5 p95 interval outliers")
    assert_keys(report["test"], "name value rule rule_value")
    assert json.loads((tmp_path / "out").read_text()) == report
    assert "<svg" in (tmp_path / "tft.html").read_text()

    again = result(f"{line} --find-batch-size --baseline baseline.json --threshold 1000")
    assert again["batch"] == 2
    assert_keys(again["baseline"], "regression warnings changes")
    assert_keys(again["baseline"]["changes"]["tft/batch-2/step_ms"], "baseline current verdict")


def test_train_gat_on_an_exported_graph(result, tmp_path):
    export = [sys.executable, ROOT / "examples" / "export_pyg.py"]
    subprocess.run([*export, "karate", "KarateClub", "--random-split"], cwd=tmp_path, check=True)
    outcome = result(
        f"""train_gat --data karate --seed 1 --epochs 3 --patience 5 --heads 2 --hidden 4
        --dropout 0.1 --lr 0.01 --weight-decay 0 --raw-features --dense --report
        --decimal-mark point {HARDWARE}"""
    )
    assert_keys(
        outcome,
        """test_accuracy validation_accuracy validation_loss epoch_ms epochs best_epoch
        generated_data device precision path""",
    )
    assert (outcome["epochs"], outcome["generated_data"]) == (3, False)


def test_train_lm(result, tmp_path):
    (tmp_path / "text").write_text("a released flag keeps its meaning. " * 30)
    line = f"""train_lm --text text --seed 1 --steps 4 --batch 4 --context 16 --window 8 --layers 1
        --heads 2 --width 16 --dropout 0.1 --lr 0.01 --warmup 1 --sample 5 --timeout 60 --bind-numa
        {HARDWARE}"""
    saved = f"{line} --micro-batch 2 --checkpoint run --checkpoint-every 2 --save-weights weights"
    first = result(saved)
    assert_keys(
        first,
        """validation_loss parameters step_ms world_size resumed_from_step skipped_steps micro_batch
        peak_memory_bytes vocabulary generated_data device precision""",
    )
    assert first["micro_batch"] == 2
    assert result(saved)["resumed_from_step"] == 4
    more = "--load-weights weights --find-batch-size --gradient-checkpointing --compile --recommend"
    assert result(f"{line} {more}")["validation_loss"] < first["validation_loss"]


def test_train_stock_gnn(result):
    outcome = result(
        f"train_stock_gnn --data stocks --seed 1 --epochs 1 --neighbours 2 {MARKET} {HARDWARE}"
    )
    assert_keys(outcome, "test_loss baseline_loss validation_loss stocks edges generated_data")
    assert outcome["stocks"] == 3
