import json
import multiprocessing
import shutil
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import tvm

import tvm_tirx

torch = pytest.importorskip("torch")

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))

from benchmarks import checking, cli, clocks, programs, report  # noqa: E402
from benchmarks.cases import Case, Draw, Spec, kinds_of, select  # noqa: E402
from benchmarks.families import FAMILIES  # noqa: E402
from benchmarks.workers import Worker, WorkerError  # noqa: E402


class Smallest(Draw):
    def size(self, least, most, multiple=1):
        return max(least, 3)

    def among(self, sizes):
        return sizes[0]


SMALL = [
    Spec(family, name, kind.draw(Smallest(0)))
    for family in FAMILIES
    for name, kind in kinds_of(family).items()
]
# These draw no small case, and the backend claims nothing of a network on the CPU.
LARGE = {("float32", "large"), *(("quantised", x) for x in ("decode", "prefill", "gated"))}
RUNNABLE = [spec for spec in SMALL if spec[:2] not in LARGE and spec.family != "networks"]
RUNNABLE += select(["quantised.decode:act-order,3,64,256", "quantised.gated:nvfp4,3,64,256"])
NOT_QUICK_ON_LLVM = "schedules", "models", "builds", "prefill"


def check_on_llvm(case, contender):
    inputs = contender.prepare(*case.inputs)
    outputs = checking.as_list(contender.build(*inputs)(*inputs))
    checking.check(case, outputs, checking.expected(case), contender.roundings)


def run_command(folder, *arguments):
    status = cli.main([*map(str, arguments), "--out", str(folder)])
    results = json.loads((folder / "results.json").read_text())
    assert (folder / "results.md").read_text() == report.markdown(results)
    return status, results["cases"]


@pytest.mark.parametrize(
    "spec", [x for x in RUNNABLE if x.family not in NOT_QUICK_ON_LLVM], ids=str
)
def test_the_first_interface_of_each_kind_matches_its_reference(spec):
    case = spec.make("cpu")
    check_on_llvm(case, next(iter(case.ours.values())))


@pytest.mark.sampled
@pytest.mark.parametrize("spec", RUNNABLE, ids=str)
def test_each_interface_matches_and_each_program_assembles(spec):
    case = spec.make("cpu")
    for name, contender in case.ours.items():
        if name not in ("operators, compiled", "Schedule"):  # A schedule does not build for llvm.
            check_on_llvm(case, contender)
        if contender.program:
            assert tvm_tirx.explain(contender.program(), "sm_90a").cubin


@pytest.mark.parametrize("fault", [torch.nan, 0.05])
def test_the_check_finds_one_unwritten_or_wrong_element(fault):
    x = torch.randn(300, 256, generator=torch.Generator().manual_seed(0))
    case = Case([x], torch.neg, {}, {})
    exact, result = checking.expected(case), -x.bfloat16()
    assert 1e-3 < checking.check(case, [result], exact, 0) < 2e-3
    result[299, 255] += fault
    with pytest.raises(ArithmeticError, match=r"^1 wrong elements"):
        checking.check(case, [result], exact, 0)


def test_shapes_follow_the_seed_and_every_kind_is_drawn():
    drawn = select(FAMILIES, 5, "one")
    assert drawn == select(FAMILIES, 5, "one") != select(FAMILIES, 5, "two")
    assert {spec[:2] for spec in drawn} == {spec[:2] for spec in SMALL}
    assert [spec for spec in drawn if spec.family == "fusion"] == select(["fusion"], 5, "one")
    assert len(select(["fusion"], 5, "one")) == 5
    every = drawn + select(FAMILIES)
    assert all(select([str(spec)]) == [spec] for spec in every)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["conv"], "'conv' is no family; choose from products"),
        (["rows.sort"], "'sort' is no kind of rows; choose from softmax"),
        (["rows.softmax:8"], "takes m,n, not 8"),
        (["--baseline", "docs"], "the folder that holds tvm_tirx"),
    ],
)
def test_a_bad_argument_is_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        cli.main(arguments)
    assert message in capsys.readouterr().err


def test_the_report_compares_with_the_best_peer_and_shows_what_failed():
    def row(case, **groups):
        def entry(time):
            return {"microseconds": time} if time else {"error": "It hung.\nTraceback"}

        entries = {
            group: {k: entry(t) for k, t in times.items()} for group, times in groups.items()
        }
        return {"family": "sums", "case": case, "selector": case, **entries}

    rows = [
        row("one", ours={"a": 2, "b": 4}, peers={"x": 9, "y": 8}, baseline={"a": 3}),
        row("two", ours={"a": 16, "b": None}, peers={"x": 9, "y": None}, baseline={"a": 12}),
    ]
    text = report.markdown({"machine": "A card", "command": "", "cases": rows})
    assert "| **sums** | all | 1.65 | 0.56 | 1 of 3 | two | 16.0 | 1.061 | 0.750 | 1 |" in text
    assert "|  | a | 1.50 | 0.56 | 1 of 2 | two | 16.0 | 1.061 | 0.750 |  |" in text
    assert "| sums.one | a | y | 8.0 | 2.0 | 4.00 | 1.500 |" in text
    assert "| sums.two | b | x | 9.0 | failed |  |  |" in text
    assert "### Failures\n\n- `two`, b: It hung.\n" in text
    assert "### Peers that did not run\n\n- `two`, y: It hung.\n" in text


def test_a_run_times_another_checkout_and_outlives_a_failed_case(tmp_path):
    """The other checkout's attention is wrong, which shows that its own code is what runs."""
    other = shutil.copytree(ROOT / "python", tmp_path / "python")
    with (other / "tvm_tirx/workloads/__init__.py").open("a") as file:
        file.write("\nimport functools\nattention = functools.partial(attention, scale=0.5)\n")
    cases = "formats.tf32:3,64,64", "formats.tf32:x,64,64", "builds.attention:64"
    options = "--device", "cpu", "--workers", "1", "--seconds", "0", "--baseline", other
    skip = "--skip", "formats/torch.*"
    status, (right, failed, build) = run_command(tmp_path, *cases, *options, *skip)
    assert status == 1 and list(right["peers"]) == ["eager"]
    assert all(
        next(iter(right[x].values()))["microseconds"] > 0 for x in ("ours", "peers", "baseline")
    )
    assert "TypeError" in failed["ours"]["the whole case"]["error"]
    assert build["ours"]["tiles"]["microseconds"] > 0
    assert "wrong elements" in build["baseline"]["tiles"]["error"]


def test_a_worker_that_overruns_is_ended():
    with closing(Worker(None, 0.01, "cpu", False)) as worker:
        with pytest.raises(WorkerError, match=r"took over 0\.01 s"):
            worker.call("probe")
        assert not multiprocessing.active_children()


@pytest.mark.gpu
def test_a_race_rotates_over_copies_that_exceed_the_cache():
    main = tvm.compile(programs.product(64, 1024, 1024), "cuda", tir_pipeline="tvm_tirx")["main"]
    x, w, y = (tvm.runtime.empty((rows, 1024), "bfloat16", tvm.cuda()) for rows in (64, 1024, 64))
    addresses = set()

    def launch(*tensors):
        addresses.add(tensors[1].data_ptr())
        main(*tensors)

    assert clocks.timing.race({"one": partial(launch, x, w, y)}, seconds=0)["one"] > 0
    assert len(addresses) * 2 * 1024**2 > 3 * tvm.cuda().l2_cache_size_bytes


@pytest.mark.gpu
def test_a_run_times_every_interface(tmp_path):
    status, [row] = run_command(tmp_path, "symbolic.linear:200,264,136", "--seconds", "0.02")
    assert (status, len(row["ours"]), len(row["peers"])) == (0, 4, 2)
    assert all(entry["microseconds"] > 0 for entry in (row["ours"] | row["peers"]).values())
