"""The counts of ./dev gpu-cost, on made-up disassemblies whose figures are known."""

from math import inf

import pytest

from tools.gpu_cost import __main__ as command
from tools.gpu_cost import machine_code, targets, toolchain, traffic
from tools.gpu_cost.disassembly import read_kernels, short_name
from tools.gpu_cost.figures import Measure
from tools.gpu_cost.report import table

# entry<gat::Sum<BFloat16>>, in hearth::kernels::gpu::device
SYMBOL = "_ZN6hearth7kernels3gpu6device5entryINS2_3gat3SumINS0_8BFloat16EEEEEvT_l"
HMMA = "HMMA.16816.F32.BF16 R40, R44, R48, R40"
MFMA = "v_mfma_f32_16x16x16_bf16 v[40:43], v[44:45], v[46:47], v[40:43]"
BAR = "BAR.SYNC.DEFER_BLOCKING 0x0"
LOAD = "LDG.E.128 R4, desc[UR4][R2.64]"


def labelled(program):
    """Instructions end at a semicolon or a line's end, and `name:` before one is its label."""
    lines, labels = [], {}
    for line in filter(None, map(str.strip, program.replace("\n", ";").split(";"))):
        while line.split()[0].endswith(":"):
            label, line = line.split(maxsplit=1)
            labels[label[:-1]] = len(lines)
        lines.append(line)
    return lines, labels


def sass(program):
    lines, labels = labelled(program + "; EXIT")
    text = f" Function {SYMBOL}:\n  REG:168 STACK:24 SHARED:1024 LOCAL:0\n\t\tFunction : {SYMBOL}\n"
    for n, line in enumerate(lines):
        words = [hex(16 * labels[word]) if word in labels else word for word in line.split()]
        text += f"        /*{16 * n:04x}*/       {' '.join(words)} ;   /* 0x000fe20000000800 */\n"
    return text


def amd(program):
    lines, labels = labelled(program + "; s_endpgm")
    text = f"    .name:  {SYMBOL}\n    .private_segment_fixed_size: 24\n    .vgpr_count:  168\n"
    text += f"0000000000001000 <{SYMBOL}>:\n"
    for n, line in enumerate(lines):
        words = [str((labels[w] - n - 1) % 2**16) if w in labels else w for w in line.split()]
        text += f"\t{' '.join(words)} // {0x1000 + 4 * n:012X}: BF800000\n"
    return text


def figures_of(text):
    (kernel,) = read_kernels(text)
    return machine_code.measure(kernel)


def nvidia_loop(body):
    return figures_of(sass(f"top: {BAR}; {body}; @P0 BRA top"))


def amd_loop(body):
    return figures_of(amd(f"top: s_barrier; {body}; s_cbranch_scc1 top"))


@pytest.mark.parametrize("text", [sass("NOP"), amd("s_nop 0")])
def test_reads_the_name_registers_and_spills(text):
    (kernel,) = read_kernels(text)
    assert (kernel.name, kernel.registers, kernel.spilled_bytes) == ("gat::Sum<BFloat16>", 168, 24)
    assert read_kernels(text, "DualGemm") == []


def test_a_kernel_has_one_name_on_a_card_and_in_the_emulator():
    name = "hearth::kernels::gpu::emulated_cdna::gat::Sum<hearth::kernels::BFloat16> "
    assert short_name(name) == "gat::Sum<BFloat16>"


def test_counts_a_trip_on_nvidia():
    figures = nvidia_loop(
        f"LDSM.16.M88.4 R8, [R1]; LDSM.16.MT88.2 R8, [R1]; {HMMA}; {HMMA}; {BAR}; {HMMA}; {HMMA}"
    )
    assert figures[Measure.PER_MATRIX] == 9 / 4
    assert figures[Measure.MATRIX_PER_BARRIER] == 2
    assert figures[Measure.LDMATRIX_BYTES] == (512 + 256) / 4


def test_a_permute_is_no_read_of_a_tile():
    figures = amd_loop(f"ds_read_b128 v[4:7], v1; ds_bpermute_b32 v9, v2, v3; {MFMA}; {MFMA}")
    assert (figures[Measure.SHARED_READS], figures[Measure.SHUFFLES]) == (0.5, 1)


def test_the_trip_skips_a_mask_but_no_product():
    figures = nvidia_loop(
        f"""@P1 BRA idle; {HMMA}
            @P2 BRA unmasked; FADD R1, R1, R2; FADD R1, R1, R2
            unmasked: {HMMA}
            idle: NOP"""
    )
    assert (figures[Measure.INSTRUCTIONS], figures[Measure.MATRIX]) == (7, 2)


def test_many_branches_take_no_longer_than_their_code():
    steps = [f"@P1 BRA past{n}; FADD R1, R1, R2; past{n}: {HMMA}" for n in range(300)]
    assert nvidia_loop(";".join(steps))[Measure.INSTRUCTIONS] == 602


def test_follows_a_block_that_lies_outside_the_loop():
    program = f"""top: s_barrier; s_cbranch_vccz far; back: s_cbranch_scc1 top; s_endpgm
                  far: {MFMA}; s_branch back"""
    assert figures_of(amd(program))[Measure.INSTRUCTIONS] == 5


def test_follows_a_far_jump():
    back = "s_getpc_b64 s[2:3]; s_add_u32 s2, s2, 0xfffffff0; s_addc_u32 s3, s3, -1"
    program = f"s_barrier; {MFMA}; s_cbranch_scc0 end; {back}; s_setpc_b64 s[2:3]; end: s_nop 0"
    assert figures_of(amd(program))[Measure.INSTRUCTIONS] == 7


def test_the_hot_loop_has_a_barrier_and_the_most_products_of_the_innermost():
    program = f"""outer: {HMMA}; {HMMA}
                  small: {BAR}; {HMMA}; @P0 BRA small
                  hot: {BAR}; {HMMA}; {HMMA}; @P0 BRA hot
                  free: {HMMA}; {HMMA}; {HMMA}; @P0 BRA free
                  @P1 BRA outer"""
    figures = figures_of(sass(program))
    assert (figures[Measure.INSTRUCTIONS], figures[Measure.INNER_LOOPS]) == (4, 0)
    assert Measure.MATRIX not in figures_of(sass(f"{BAR}; {HMMA}"))


def test_owns_up_to_an_inner_loop():
    assert nvidia_loop(f"again: {HMMA}; @P1 BRA again")[Measure.INNER_LOOPS] == 1


@pytest.mark.parametrize(
    ("body", "blocking"),
    [
        (f"{LOAD}; STS.128 [R1], R4; {HMMA}", 1),
        (f"{LOAD}; {HMMA}; STS.128 [R1], R4", 0),
        (f"STS.128 [R1], R4; {HMMA}; {LOAD}", 1),
        (f"STS.128 [R1], R4; {LOAD}; {HMMA}", 0),
        (f"LDGSTS.E.BYPASS.128 [R1], desc[UR4][R2.64]; STS.128 [R1], R0; {HMMA}", 0),
        (f"{LOAD}; PRMT R9, R7, 0x5410, R20; STS.64 [R1], R8; {HMMA}", 1),
        (f"{LOAD}; STS [R4], R8; {HMMA}", 0),
        (f"{LOAD}; MOV R4, RZ; STS [R1], R4; {HMMA}", 0),
        (f"{LOAD}; @P1 MOV R4, RZ; STS [R1], R4; {HMMA}", 1),
        (f"@P1 BRA past; {LOAD}; past: STS.128 [R1], R4; {HMMA}", 1),
        (f"{LOAD}; @P1 BRA idle; {HMMA}; idle: STS.128 [R1], R4", 0),
    ],
)
def test_loads_that_block_on_nvidia(body, blocking):
    assert nvidia_loop(body)[Measure.BLOCKING_LOADS] == blocking


@pytest.mark.parametrize(
    ("between", "blocking"),
    [
        ("v_perm_b32 v9, v7, v20, s2", 1),
        ("v_dual_mov_b32 v20, v4 :: v_dual_mov_b32 v8, v5", 1),
        ("v_dual_mov_b32 v20, v4 :: v_dual_mov_b32 v8, v21", 0),
        (f"{MFMA}; v_perm_b32 v9, v7, v20, s2", 0),
    ],
)
def test_loads_that_block_on_amd(between, blocking):
    body = f"global_load_dwordx4 v[4:7], v[2:3], off; {between}; ds_write_b64 v1, v[8:9]; {MFMA}"
    assert amd_loop(body)[Measure.BLOCKING_LOADS] == blocking


def test_an_edge_trip_has_its_gathers_exchanges_and_one_store():
    def edge_figures(gathers):
        program = f"""top: @P1 BRA none; {";".join([LOAD] * gathers)}; MUFU.EX2 R8, R8
                      none: @P2 BRA.DIV UR4, slow; SHFL.BFLY PT, R9, R8, 0x1, 0x1f
                      done: @P3 BRA optional; STG.E desc[UR4][R2.64], R9
                      optional: @P4 BRA next; IADD3 R2, R2, 0x4, RZ; STG.E desc[UR4][R2.64], R9
                      next: @P0 BRA top; EXIT
                      slow: SHFL.BFLY PT, R9, R8, 0x1, 0x1f; SHFL.IDX PT, R9, R8; BRA done"""
        return figures_of(sass(program))

    assert edge_figures(4)[Measure.PER_FOUR_EDGES] == 12
    assert Measure.PER_FOUR_EDGES not in edge_figures(2)


def test_averages_the_widths_of_global_stores():
    nvidia = sass("STG.E.128 [R2]; STG.E.64 [R2]; STG.E [R2]; STG.E.U16 [R2]; STS [R1], R4")
    cdna = amd(";".join(f"global_store_{w} v0" for w in ("dwordx4", "dwordx2", "dword", "short")))
    rdna = amd(";".join(f"global_store_{w} v0" for w in ("b128", "b64", "b32", "d16_hi_b16")))
    for figures in map(figures_of, (nvidia, cdna, rdna)):
        assert figures[Measure.STORE_BYTES] == (16 + 8 + 4 + 2) / 4
    with_bias = sass(f"top: {HMMA}; STG.E [R2]; @P0 BRA top; STG.E.64 [R2]")
    assert figures_of(with_bias)[Measure.STORE_BYTES] == 8


NORM = {
    "loaded|norm backward|x": "1024 1024 2048 64",
    "stored|norm backward|grad_x": "1024 1024 1024 128",
    "kernel|norm backward|hearth::kernels::gpu::emulated_sm80::Norm": "256 64 64 4 8 1 6 4 0 0",
}


def test_the_emulators_counts_become_shares_and_passes():
    rows = traffic.measure(NORM)
    assert rows["norm backward"] == {Measure.PASSES: 3}
    assert rows["norm backward: grad_x"][Measure.STORE_SHARE] == 25
    assert rows["norm backward: Norm"] == {
        Measure.THREADS: 256,
        Measure.SHARED_BYTES: 64,
        Measure.LOAD_SHARE: 50,
        Measure.STORE_SHARE: 25,
        Measure.READ_CYCLES: 1.5,
    }


def test_traffic_that_the_emulator_did_not_see_gives_no_figure():
    rows = traffic.measure(NORM | {"stored|norm backward|grad_x": "1024 512 512 16"})
    assert rows["norm backward: grad_x"] == {Measure.SEEN: 50}
    assert "norm backward" not in rows
    with_blind_kernel = NORM | {"kernel|norm backward|Plain": "256 0 0 0 0 0 0 0 0 0"}
    assert "norm backward" not in traffic.measure(with_blind_kernel)


ALL_TARGETS = targets.CODE_TARGETS + targets.TRAFFIC_TARGETS


def results_on_target():
    results = {architecture: {} for architecture in targets.ARCHITECTURES}
    for target in ALL_TARGETS:
        bound = target.at_least if target.at_most == inf else target.at_most
        for architecture in target.on:
            for subject in target.subjects:
                results[architecture].setdefault(subject, {}).setdefault(target.measure, bound)
    return results


def misses(results):
    return [verdict for verdict in targets.verdicts(results, ALL_TARGETS) if verdict]


@pytest.mark.parametrize("target", ALL_TARGETS, ids=lambda target: target.measure.name)
def test_each_target_fails_on_a_worse_figure_and_on_none(target):
    assert misses(results_on_target()) == []
    worse = target.at_least - 0.01 if target.at_most == inf else target.at_most + 0.01
    for architecture in target.on:
        for subject in target.subjects:
            results = results_on_target()
            rows, named = results[architecture], f"{architecture}: {subject} "
            rows[subject][target.measure] = worse
            assert misses(results)[0].startswith(f"{named}has {worse:.4g} for")
            del rows[subject][target.measure]
            assert misses(results)[0].startswith(f"{named}has no figure")
            del rows[subject]
            assert misses(results)[0] == f"{named}was not found"


def test_every_kernel_keeps_to_the_spill_budget():
    results = results_on_target()
    results["gfx942"]["Other"] = {Measure.SPILLED_BYTES: 272}
    assert misses(results) == []
    results["gfx942"]["Other"] = {Measure.SPILLED_BYTES: 276}
    assert misses(results) == [
        'gfx942: Other has 276 for "Spilled bytes"; the target is at most 272'
    ]


def test_a_table_has_only_the_columns_that_its_rows_fill():
    results = {"sm_90": {"A": {Measure.MATRIX: 100}, "B": {Measure.PASSES: 2.504}, "C": {}}}
    assert table(results, "Kernel", lambda name, _: name != "C").splitlines() == [
        "| Kernel | On    | MMAs | Passes |",
        "| ------ | ----- | ---- | ------ |",
        "| `A`    | sm_90 | 100  |        |",
        "| `B`    | sm_90 |      | 2.5    |",
    ]


def test_a_name_selects_the_sources_that_can_hold_it(tmp_path):
    for family, kernel in (("gat", "Propagate"), ("ffn", "DualGemm")):
        (tmp_path / family).mkdir()
        (tmp_path / family / "gpu.cu").write_text(f'#include "{family}/kernel.cuh"\n')
        (tmp_path / family / "kernel.cuh").write_text(f"struct {kernel};\n")

    def families(wanted):
        return [source.parent.name for source in toolchain.sources_for(wanted, tmp_path)]

    assert families("") == ["ffn", "gat"]
    assert families("Propagate<Half") == families("gat::") == ["gat"]
    assert families("Missing") == []


def test_only_check_turns_a_miss_into_a_failure(monkeypatch):
    results = results_on_target()
    monkeypatch.setattr(command, "measure_code", lambda *_: results)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["gpu-cost", "--only", "code", *arguments])
        command.main()

    run("--check")
    del results["gfx1100"]["ffn::DualGemm<BFloat16>"]
    run()
    with pytest.raises(SystemExit, match="checks passed"):
        run("--check")
