"""The options of `to_relax`, what it refuses, and what it leaves whole."""

import re

import pytest
import torch
import torch.nn.functional as F
import tvm
from exports import Calls, build, export
from tvm import relax

from tvm_tirx.ir import collect
from tvm_tirx.torch import to_relax


def test_an_operator_with_no_conversion_is_refused_with_its_place():
    model = torch.nn.Sequential(torch.nn.ReLU(), Calls(torch.linalg.matrix_exp))
    with pytest.raises(NotImplementedError, match=r"(?s)matrix_exp.* in 1 \(exports.Calls\).*line"):
        to_relax(torch.export.export(model, (torch.ones(3, 3),)))


class Renormed(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.1, 0.1)
        return super().forward(x)


@pytest.mark.parametrize(
    "model, reason",
    [
        (torch.nn.Dropout(), "random numbers"),
        (Renormed(), "update the parameter weight in place"),
        (Calls(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)), "dropout_p=0.5"),
        (Calls(lambda x: torch.fft.fft(x).abs()), "complex64"),
        (Calls(lambda x: x.view(torch.int8)), "float32 to int8"),
    ],
    ids=["dropout", "parameter", "argument", "complex", "width"],
)
def test_nothing_is_ignored(model, reason):
    with pytest.raises(NotImplementedError, match=reason):
        to_relax(torch.export.export(model, (torch.ones(2, 4, 4),)))


def test_weights_may_be_passed_in():
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3)),
        torch.randn(2, 4),
    )
    mod = to_relax(torch.export.export(model.eval(), (x,)), keep_params_as_input=True)
    mod, weights = relax.frontend.detach_params(mod)
    assert mod["main"].attrs["num_input"] == 1
    (y,) = build(mod, "cpu")(x, *map(torch.from_dlpack, weights["main"]))
    torch.testing.assert_close(y, model(x))


def test_the_form_of_the_result():
    def result(**options):
        return to_relax(program, **options)["main"].body.body

    program = export(torch.exp, torch.ones(2))
    assert isinstance(result(run_ep_decomposition=False).ty, relax.TensorType)
    bound = result(unwrap_unit_return_tuple=False)
    assert isinstance(bound, tvm.ir.Var) and len(bound.ty.fields) == 1
    assert isinstance(
        result(unwrap_unit_return_tuple=False, no_bind_return_tuple=True), relax.Tuple
    )


def test_a_custom_converter_gets_its_operator_whole():
    def doubled(node, importer):
        x = importer.retrieve_args(node)[0]
        return importer.block_builder.emit(relax.op.add(x, x))

    program = export(lambda x: F.gelu(x) + F.layer_norm(x, (2,)), torch.ones(2))
    converters = dict.fromkeys(["gelu.default", "layer_norm.default"], doubled)
    (y,) = build(to_relax(program, custom_convert_map=converters), "cpu")(torch.tensor([1.0, -2.0]))
    assert y.tolist() == [4, -8]


def test_weights_are_not_copied():
    model = torch.nn.Linear(64, 64, bias=False)
    main = to_relax(torch.export.export(model, (torch.ones(2, 64),)))["main"]
    (weight,) = collect(main.body, tvm.ir.GenericConst)
    assert torch.from_dlpack(weight.value).data_ptr() == model.weight.data_ptr()


def test_a_result_is_never_an_input_itself():
    x = tvm.runtime.from_dlpack(torch.ones(2))
    built = tvm.compile(to_relax(export(torch.clone, torch.ones(2))), "llvm")
    torch.from_dlpack(relax.VirtualMachine(built, tvm.cpu())["main"](x)).zero_()
    assert x.numpy().tolist() == [1, 1]


def test_a_layer_and_its_activation_are_one_tensor_core_kernel():
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.GELU()).bfloat16()
    mod = to_relax(torch.export.export(model, (torch.ones(2, 64, 64).bfloat16(),)))
    with tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}):
        (library,) = relax.get_pipeline("tvm_tirx")(mod).attrs["external_mods"]
    source = library.imports[0].inspect_source()
    assert len(set(re.findall(r"__global__ void \S+( \d+\))? (\w+)\(", source))) == 1
    assert "wgmma" in source and "erf" in source
