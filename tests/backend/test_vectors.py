"""Every row of the vectors, through the Python classes."""

import ctypes
import json
from pathlib import Path

import pytest
import tvm
import tvm_ffi

import tvm_tirx
from tvm_tirx.backend.cuda.op import decode_instr_descriptor


def rows(name):
    text = (Path(__file__).parent / "vectors" / f"{name}.jsonl").read_text()
    return [json.loads(line) for line in text.splitlines()]


def instruction(block_scaled, **fields):
    if block_scaled:
        return tvm_tirx.TCGen05InstrDescriptorBlockScaledAttrs(**fields)
    return tvm_tirx.TCGen05InstrDescriptorAttrs(**fields)


def accepts(mode, data_type, address_offset, dims, strides, element_strides, box=None, **fields):
    tensor = {"dims": dims, "strides": strides, "element_strides": element_strides}
    fields |= {"descriptor_dtype": "uint8", "rank": len(dims), "force_cu_dtype": data_type}
    try:
        if mode == "tiled":
            attrs = tvm_tirx.TensorMapEncodeTiledAttr(**fields)
            attrs.validate(address=4096 + address_offset, box=box, **tensor)
        else:
            attrs = tvm_tirx.TensorMapEncodeIm2ColAttr(**fields)
            attrs.validate(address=4096 + address_offset, **tensor)
    except tvm_tirx.DescriptorError:
        return False
    return True


def test_legal_instructions():
    for row in rows("instr_legal"):
        word = row.pop("expect")
        attrs = instruction(**row)
        assert attrs.encode() == word, row
        decoded = decode_instr_descriptor(word, attrs.kind, attrs.n_cta_groups)
        assert tvm_ffi.structural_equal(decoded.attrs, attrs), row


def test_illegal_instructions():
    for row in rows("instr_illegal"):
        field, _ = row.pop("field"), row.pop("why")
        with pytest.raises(tvm_tirx.DescriptorError, match=f"{field} = "):
            instruction(**row)


def test_tensor_maps():
    for row in rows("tensor_maps"):
        accepted = row.pop("accepted")
        assert accepts(**row) == accepted, row


@pytest.mark.skipif(not tvm.cuda().exist, reason="needs a GPU")
def test_the_driver_encodes_each_accepted_map():
    memory, encoded = tvm.runtime.empty((1024,), "uint8", tvm.cuda()), (ctypes.c_char * 128)()
    for row in filter(lambda row: row["accepted"], rows("tensor_maps")):
        copied = row.get("box") or [
            *row["lower_corner"],
            *row["upper_corner"],
            row["channels_per_pixel"],
            row["pixels_per_column"],
        ]
        ctypes.memset(encoded, 0, 128)
        tvm_ffi.get_global_func(f"tvm_tirx.encode_{row['mode']}")(
            "T",
            ctypes.c_void_p(ctypes.addressof(encoded)),
            row["data_type"],
            len(row["dims"]),
            *(row[option] for option in ("interleave", "swizzle", "l2_promotion", "oob_fill")),
            ctypes.c_void_p(memory.data_ptr() + row["address_offset"]),
            *row["dims"] + row["strides"] + row["element_strides"] + copied,
        )
        assert any(encoded.raw), row
