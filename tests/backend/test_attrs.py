"""The attrs as reflected TVM objects."""

import copy
import pickle
import subprocess
import sys

import pytest
import tvm
import tvm_ffi
from hypothesis import given, settings
from hypothesis import strategies as st

from tvm_tirx import (
    DescriptorError,
    TCGen05InstrDescriptorAttrs,
    TCGen05InstrDescriptorBlockScaledAttrs,
    TensorMapEncodeIm2ColAttr,
    TensorMapEncodeTiledAttr,
)

OPERANDS = {"d_dtype": "float32", "a_dtype": "float8_e4m3fn", "b_dtype": "float8_e5m2"}
SCALES = {"sfa_dtype": "float8_e8m0fnu", "sfb_dtype": "float8_e8m0fnu"}
SHAPE = {"M": 128, "N": 64, "K": 32, "trans_a": False, "trans_b": True}
MODIFIERS = {"n_cta_groups": 1, "neg_a": False, "neg_b": False}
MAP = {"descriptor_dtype": "float16", "rank": 4}
OPTIONS = {"interleave": 0, "swizzle": 0, "l2_promotion": 0, "oob_fill": 0, "force_cu_dtype": -1}
WINDOW = {"lower_corner": [-1, -2], "upper_corner": [0, -1]}
WINDOW |= {"channels_per_pixel": 64, "pixels_per_column": 128}

# Each class's fields in order, with the defaults of those that have one.
FIELDS = {
    TCGen05InstrDescriptorAttrs: OPERANDS
    | SHAPE
    | MODIFIERS
    | {"sat_d": False, "is_sparse": False},
    TCGen05InstrDescriptorBlockScaledAttrs: OPERANDS
    | SCALES
    | SHAPE
    | MODIFIERS
    | {"is_sparse": False},
    TensorMapEncodeTiledAttr: MAP | OPTIONS,
    TensorMapEncodeIm2ColAttr: MAP | OPTIONS | WINDOW,
}
DEFAULTED = {*MODIFIERS, *OPTIONS, "sat_d", "is_sparse"}
each_class = pytest.mark.parametrize("cls", FIELDS)


def make(cls, **changes):
    required = {name: value for name, value in FIELDS[cls].items() if name not in DEFAULTED}
    return cls(**required | changes)


def variant(cls):
    return make(cls, **({"neg_b": True} if "M" in FIELDS[cls] else {"swizzle": 3}))


@each_class
def test_type_and_fields(cls):
    attrs, info = make(cls), cls.__tvm_ffi_type_info__
    assert isinstance(attrs, tvm.ir.Attrs)
    assert info.type_key == f"tirx.cuda.{cls.__name__}"
    assert [field.name for field in info.fields] == list(FIELDS[cls])
    for name, expected in FIELDS[cls].items():
        value = getattr(attrs, name)
        assert (list(value) if isinstance(expected, list) else value) == expected
        assert f"{name}=" in repr(attrs)
        with pytest.raises(AttributeError):
            setattr(attrs, name, value)


@pytest.mark.parametrize("cls", list(FIELDS)[:3])
def test_positional_arguments(cls):
    assert tvm_ffi.structural_equal(cls(*FIELDS[cls].values()), make(cls))


@each_class
def test_bad_arguments(cls):
    number = "M" if "M" in FIELDS[cls] else "rank"
    for changes in ({"colour": 1}, {number: "four"}, {number: 4.5}, {number: None}):
        with pytest.raises(TypeError):
            make(cls, **changes)
    with pytest.raises(TypeError):
        cls()


@each_class
def test_structural_equality_and_hash(cls):
    assert tvm_ffi.structural_equal(make(cls), make(cls))
    assert tvm_ffi.structural_hash(make(cls)) == tvm_ffi.structural_hash(make(cls))
    assert not tvm_ffi.structural_equal(make(cls), variant(cls))
    assert tvm_ffi.structural_hash(make(cls)) != tvm_ffi.structural_hash(variant(cls))


@each_class
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda value: pickle.loads(pickle.dumps(value)),
        lambda value: tvm.ir.load_json(tvm.ir.save_json(value)),
    ],
    ids=["copy", "deepcopy", "pickle", "json"],
)
def test_duplicates(cls, duplicate):
    attrs = variant(cls)
    twin = duplicate(attrs)
    assert type(twin) is cls and tvm_ffi.structural_equal(twin, attrs)
    call = tvm.ir.Call("tirx.exp", [1.0], attrs=attrs, ret_ty="float32")
    assert tvm_ffi.structural_equal(duplicate(call).attrs, attrs)


def test_edited_json_cannot_be_encoded():
    text = tvm.ir.save_json(make(TCGen05InstrDescriptorAttrs, N=208))
    with pytest.raises(DescriptorError, match="N = 209"):
        tvm.ir.load_json(text.replace("208", "209")).encode()


def test_an_error_gives_the_field_the_value_the_rule_and_a_remedy():
    with pytest.raises(ValueError) as caught:
        make(TCGen05InstrDescriptorAttrs, N=24)
    assert caught.type is DescriptorError
    assert str(caught.value) == (
        "N = 24: kind f8f6f4 on one CTA with B transposed needs a multiple of 16 from 16 to 256; "
        "use 32"
    )


@each_class
@settings(derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_no_field_value_panics(cls, data):
    integers = st.integers(-(2**63), 2**63 - 1)
    by_type = {bool: st.booleans(), int: integers, str: st.text(), list: st.lists(integers)}
    name = data.draw(st.sampled_from([name for name in FIELDS[cls] if name != "descriptor_dtype"]))
    value = data.draw(by_type[type(FIELDS[cls][name])])
    try:
        attrs = make(cls, **{name: value})
    except DescriptorError:
        return
    assert getattr(attrs, name) == value or list(getattr(attrs, name)) == value


@pytest.mark.parametrize("first", ["tvm", "tvm_tirx"])
def test_either_import_registers_the_attrs(first):
    text = tvm.ir.save_json(make(TensorMapEncodeTiledAttr))
    program = f"import {first}, tvm; assert tvm.ir.load_json({text!r}).cu_dtype == 6"
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], check=True)
