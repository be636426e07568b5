"""What `explain` shows and draws, and the command that offers it."""

import re
from xml.etree import ElementTree

import pytest
import tvm
from programs import matmul
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import cli, tile
from tvm_tirx.backend.cuda import nvrtc
from tvm_tirx.report.usage import describe_usage

PROGRAM = "from programs import matmul\nproduct = matmul(256, 256, 128)\n"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "program.py").write_text(PROGRAM)

    def run(line, status=0):
        assert cli.main(line.split()) == status
        return capsys.readouterr()[status]

    return run


def texts(picture):
    return [x.text for x in ElementTree.fromstring(picture._repr_svg_()).iter() if x.text]


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_the_details_agree_with_the_kernel(arch):
    report = tvm_tirx.explain(matmul(4096, 4096, 4096), arch)
    details = report.details()
    assert details.split("least time:\n")[1].splitlines()[0].endswith(str(report.plan))
    assert f"{report.plan.stages} x (" in details and "producer: 1 warp," in details
    assert ("tensor memory: 512 of 512" in details) == (arch == "sm_100a")
    assert ("TCGen05InstrDescriptorAttrs" in details) == (arch == "sm_100a")
    assert details.count("and its address: K_SW128") == 2
    assert "mbarrier" not in report.ir_after("plan_memory").script()
    assert "mbarrier" in report.ir_after("lower_channels").script()
    with pytest.raises(ValueError, match="choose from tile_program, legalise, distribute"):
        report.ir_after("nothing")


def test_the_pictures_name_the_agents_and_permute_each_row():
    report = tvm_tirx.explain(matmul(4096, 4096, 4096), "sm_90a")
    slots = map(str, range(report.plan.stages))
    assert {"TMA", "wgmma", *slots} <= set(texts(report.draw_pipeline()))
    drawn = ElementTree.fromstring(report.draw_swizzle()._repr_svg_()).iter()
    across = {element.text: float(element.get("x")) for element in drawn if element.text}
    for row in range(8):
        order = sorted(range(8), key=lambda piece: across[f"{row}, {piece}"])
        assert order == [place ^ row for place in range(8)]


def copy_in_blocks(shape, block, dtype):
    @T.prim_func
    def main(X: T.Buffer(shape, dtype), Y: T.Buffer(shape, dtype)):
        for i in T.parallel(shape[0] // block[0]):
            origin = T.meta_var([i * block[0]] + [0] * (len(shape) - 1))
            tile.store(Y, origin, tile.load(X, origin, block) + 1)

    return main


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize(
    "shape, block, dtype",
    [
        ((4096,), (128,), "float32"),
        ((12, 64), (3, 64), "float16"),
        ((8, 2, 32), (2, 2, 32), "int8"),
        ((35, 7), (5, 7), "float32"),
    ],
)
def test_a_kernel_with_no_dot_has_details_and_pictures(shape, block, dtype, arch):
    report = tvm_tirx.explain(copy_in_blocks(shape, block, dtype), arch)
    assert "shared memory" in (details := report.details()) and "its address" not in details
    for picture in (report.draw_pipeline(), *map(report.draw_swizzle, report.shared_tiles)):
        assert texts(picture)


def registers_in(text):
    return [int(count) for count in re.findall(r"(\d+) registers", text)]


def test_each_kernel_has_its_own_registers_and_narrow_accesses():
    func = copy_in_blocks((64, "n"), (1, 2048), "float16")
    report = tvm_tirx.explain(func.with_attr("tvm_tirx.plan", {"threads": 128}), "sm_90a")
    wide, narrow = str(report).split("otherwise")
    assert "grid [64], " in wide and "narrower" not in wide and "through shared" not in wide
    assert "narrower than 16 bytes: 2-byte loads of X; 2-byte stores to Y" in narrow
    for text, name in (wide, "main_kernel"), (narrow, "main_kernel_1"):
        logged = report.assembler_log.split(f"properties for {name}\n")[1]
        assert registers_in(text) == registers_in(logged)[:1] and "no spills" in text
    assert "registers" not in repr(report)


def test_spills_and_exchanges_are_printed():
    @T.prim_func
    def main(X: T.Buffer((64, 64), "float32"), Y: T.Buffer((64, 64), "float32")):
        for _ in T.parallel(1):
            tile.store(Y, [0, 0], tile.load(X, [0, 0], (64, 64)).T)

    report = tvm_tirx.explain(main, "sm_90a")
    log = report.assembler_log.replace(" 0 bytes spill stores", " 24 bytes spill stores")
    assert re.search(r"through shared memory: \w+ 64 x 64 float32", str(report))
    assert "grid [1] (most SMs stay idle)" in str(report)
    kernels = [report._anatomy.placed]
    assert describe_usage(log, "main", kernels)[0].endswith("registers, 24 bytes spilled")


@pytest.mark.parametrize("arch, rows", [("sm_90a", 64), ("sm_100a", 128)])
def test_padded_dots_and_copies_by_threads_are_printed(arch, rows):
    @T.prim_func
    def main(
        A: T.Buffer((80, 27), "float16"),
        B: T.Buffer((27, 32), "float16"),
        bias: T.Buffer((32,), "float32"),
        C: T.Buffer((80, 32), "float32"),
    ):
        for m in T.parallel(2):
            y = tile.load(A, [m * 40, 0], (40, 27)) @ tile.load(B, [0, 0], (27, 32))
            tile.store(C, [m * 40, 0], y + tile.load(bias, [0], (32,)), tile.arange(32) < 7)

    printed = str(tvm_tirx.explain(main, arch))
    assert f"padded dots: 40 x 32 x 27 runs as {rows} x 32 x 32" in printed
    assert re.search(r"not TMA: loads of A \(.*multiple of 8.*stores to C \(it has a mask", printed)
    assert "bias" not in printed


def test_a_plain_product_has_nothing_to_complain_of():
    printed = str(tvm_tirx.explain(matmul(1024, 1024, 256), "sm_90a"))
    assert re.fullmatch(r" +grid \[\d+, \d+\].* \d+ registers, no spills", printed.splitlines()[-1])


def test_a_repack_and_odd_names_do_not_confuse_the_kernels():
    plan = {"copy_a": "repack", "copy_b": "repack", "split_k": 1}
    func = matmul(4, 256, 1001).with_attr("tvm_tirx.plan", plan)
    names = "é.x", "other"
    mod = tvm.IRModule({name: func.with_attr("global_symbol", name) for name in names})
    report = tvm_tirx.explain(mod, "sm_90a")
    logged = report.assembler_log.split("properties for other_kernel_1\n")[1]
    assert registers_in(printed := str(report)) == registers_in(logged)[:1] * 2
    assert "repacked by a kernel before it" in printed and "padded dots" in printed


def test_a_report_prints_without_nvrtc(monkeypatch):
    def missing(*_, **__):
        raise RuntimeError("Cannot find the headers.\nMore.")

    monkeypatch.setattr(nvrtc, "compile_cuda", missing)
    printed = str(tvm_tirx.explain(copy_in_blocks((4096,), (1024,), "float32"), "sm_90a"))
    assert "registers unknown: Cannot find the headers." in printed and "More" not in printed


def test_explain_and_build(command, tmp_path):
    assert "Roles:" in command("explain program.py --pictures pictures")
    assert ElementTree.parse(tmp_path / "pictures/pipeline.svg").getroot().tag.endswith("svg")
    assert "tcgen05" in command("explain program.py:product --arch sm_100 --after lower_tiles")
    command("build program.py --arch sm_90a -o library.so")
    assert (tmp_path / "library.so").read_bytes().count(b"\x7fELF") == 2


def test_decode_and_doctor(command):
    assert repr(tvm_tirx.decode_instr_descriptor(0x08400490, "f16", 1)) in command(
        "decode 0x08400490"
    )
    assert "128" in command("decode 0x4000004000010000 --matrix sm_90a")
    assert "works" in command("doctor")


@pytest.mark.parametrize(
    "line, reason",
    [
        ("explain missing.py", "there is no file missing.py"),
        ("explain program.py:other", "has no function other; it has product"),
        ("explain program.py --arch volta", "tvm-tirx: "),
        ("decode 0xffffffff", "tvm-tirx: "),
    ],
)
def test_mistakes_are_one_line(command, line, reason):
    assert reason in command(line, status=1)


@pytest.mark.gpu
def test_tune_and_bench(command):
    command("tune program.py --record record.json --count 2")
    assert " us with " in command("bench program.py --record record.json")
