//! The attribute objects that ride on `Call.attrs`, and what each means to the hardware.
//!
//! [`crate::register_compiler`] must have run before one is made.

// The derive macros of tvm-ffi predate the 2024 edition.
#![allow(unsafe_op_in_unsafe_fn)]

use tirx_hardware::tcgen05::{Instruction, parse_scale};
use tirx_hardware::tensor_map::{
    DataType, Fill, Im2Col, Interleave, L2Promotion, Swizzle, TensorMap,
};
use tirx_hardware::{Format, Violation};
use tvm_ffi::derive::{Object, ObjectRef};
use tvm_ffi::{Array, DLDataType, DLDataTypeExt, Object, ObjectArc, String};

use crate::reflection::{reflected_attrs, register_type};

/// TVM's `AttrsNode`, which adds nothing to the object header.
#[repr(C)]
#[derive(Object)]
#[type_key = "ir.Attrs"]
pub struct AttrsObj {
    base: Object,
}

/// A reference to any of TVM's attribute objects.
#[repr(C)]
#[derive(Clone, ObjectRef)]
pub struct Attrs {
    data: ObjectArc<AttrsObj>,
}

reflected_attrs! {
    /// A `tcgen05.mma` without block scales.
    TCGen05InstrDescriptorAttrs(InstrObj, "tirx.cuda.TCGen05InstrDescriptorAttrs")
    holds InstrFields {
        d_dtype: String,
        a_dtype: String,
        b_dtype: String,
        M: i64,
        N: i64,
        K: i64,
        trans_a: bool,
        trans_b: bool,
        n_cta_groups: i64 = 1,
        neg_a: bool = false,
        neg_b: bool = false,
        sat_d: bool = false,
        is_sparse: bool = false,
    }
}

reflected_attrs! {
    /// A `tcgen05.mma` with block scales.
    TCGen05InstrDescriptorBlockScaledAttrs(
        BlockScaledObj, "tirx.cuda.TCGen05InstrDescriptorBlockScaledAttrs"
    ) holds BlockScaledFields {
        d_dtype: String,
        a_dtype: String,
        b_dtype: String,
        sfa_dtype: String,
        sfb_dtype: String,
        M: i64,
        N: i64,
        K: i64,
        trans_a: bool,
        trans_b: bool,
        n_cta_groups: i64 = 1,
        neg_a: bool = false,
        neg_b: bool = false,
        is_sparse: bool = false,
    }
}

reflected_attrs! {
    /// The fixed part of a tiled tensor map. The options are the driver's numbers.
    TensorMapEncodeTiledAttr(TiledObj, "tirx.cuda.TensorMapEncodeTiledAttr")
    holds TiledFields {
        descriptor_dtype: DLDataType,
        rank: i64,
        interleave: i64 = 0,
        swizzle: i64 = 0,
        l2_promotion: i64 = 0,
        oob_fill: i64 = 0,
        force_cu_dtype: i64 = -1,
    }
}

reflected_attrs! {
    /// The fixed part of an im2col tensor map.
    TensorMapEncodeIm2ColAttr(Im2ColObj, "tirx.cuda.TensorMapEncodeIm2ColAttr")
    holds Im2ColFields {
        descriptor_dtype: DLDataType,
        rank: i64,
        interleave: i64 = 0,
        swizzle: i64 = 0,
        l2_promotion: i64 = 0,
        oob_fill: i64 = 0,
        force_cu_dtype: i64 = -1,
        lower_corner: Array<i64>,
        upper_corner: Array<i64>,
        channels_per_pixel: i64,
        pixels_per_column: i64,
    }
}

pub(crate) fn register() -> tvm_ffi::Result<()> {
    register_type::<TCGen05InstrDescriptorAttrs>()?;
    register_type::<TCGen05InstrDescriptorBlockScaledAttrs>()?;
    register_type::<TensorMapEncodeTiledAttr>()?;
    register_type::<TensorMapEncodeIm2ColAttr>()
}

/// Validates the instruction that either kind of fields names.
macro_rules! instruction {
    ($fields:expr, scale: $scale:expr, saturate: $saturate:expr) => {{
        let instruction = Instruction {
            d: Format::parse("d_dtype", &$fields.d_dtype)?,
            a: Format::parse_operand("a_dtype", &$fields.a_dtype)?,
            b: Format::parse_operand("b_dtype", &$fields.b_dtype)?,
            scale: $scale,
            m: $fields.M,
            n: $fields.N,
            k: $fields.K,
            trans_a: $fields.trans_a,
            trans_b: $fields.trans_b,
            cta_group: $fields.n_cta_groups,
            neg_a: $fields.neg_a,
            neg_b: $fields.neg_b,
            saturate: $saturate,
            sparse: $fields.is_sparse,
        };
        instruction.validate().map(|_| instruction)
    }};
}

/// Validates the map that either kind of fields names.
macro_rules! tensor_map {
    ($fields:expr) => {{
        let map = TensorMap {
            data_type: match $fields.force_cu_dtype {
                -1 => DataType::of_dtype(&DLDataTypeExt::to_string(&$fields.descriptor_dtype))?,
                forced => DataType::from_number(forced)?,
            },
            rank: $fields.rank,
            interleave: Interleave::from_number($fields.interleave)?,
            swizzle: Swizzle::from_number($fields.swizzle)?,
            l2_promotion: L2Promotion::from_number($fields.l2_promotion)?,
            fill: Fill::from_number($fields.oob_fill)?,
        };
        map.validate().map(|()| map)
    }};
}

impl InstrFields {
    pub fn describe(&self) -> Result<Instruction, Violation> {
        instruction!(self, scale: None, saturate: self.sat_d)
    }
}

impl BlockScaledFields {
    pub fn describe(&self) -> Result<Instruction, Violation> {
        let scale = parse_scale(&self.sfa_dtype, &self.sfb_dtype)?;
        instruction!(self, scale: Some(scale), saturate: false)
    }
}

impl TiledFields {
    pub fn describe(&self) -> Result<TensorMap, Violation> {
        tensor_map!(self)
    }
}

impl Im2ColFields {
    pub fn describe(&self) -> Result<TensorMap, Violation> {
        let map = tensor_map!(self)?;
        self.with_im2col(|im2col| im2col.validate(&map))?;
        Ok(map)
    }

    /// Lends the im2col part, whose corners must first be unpacked from their arrays.
    pub fn with_im2col<R>(&self, body: impl FnOnce(&Im2Col) -> R) -> R {
        body(&Im2Col {
            lower_corner: &self.lower_corner.iter().collect::<Vec<_>>(),
            upper_corner: &self.upper_corner.iter().collect::<Vec<_>>(),
            channels_per_pixel: self.channels_per_pixel,
            pixels_per_column: self.pixels_per_column,
        })
    }
}

/// The attribute object of the right class for an instruction.
pub fn of_instruction(instruction: &Instruction) -> Result<Attrs, Violation> {
    let name = |format: Format| String::from(format.name());
    macro_rules! fields {
        ($fields:ident { $($extra:tt)* }) => {
            $fields {
                d_dtype: name(instruction.d),
                a_dtype: name(instruction.a),
                b_dtype: name(instruction.b),
                M: instruction.m,
                N: instruction.n,
                K: instruction.k,
                trans_a: instruction.trans_a,
                trans_b: instruction.trans_b,
                n_cta_groups: instruction.cta_group,
                neg_a: instruction.neg_a,
                neg_b: instruction.neg_b,
                is_sparse: instruction.sparse,
                $($extra)*
            }
        };
    }
    instruction.validate()?;
    Ok(match instruction.scale.map(name) {
        None => TCGen05InstrDescriptorAttrs::new(fields!(InstrFields {
            sat_d: instruction.saturate
        }))?
        .into(),
        Some(scale) => TCGen05InstrDescriptorBlockScaledAttrs::new(fields!(BlockScaledFields {
            sfa_dtype: scale.clone(),
            sfb_dtype: scale
        }))?
        .into(),
    })
}
