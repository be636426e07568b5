//! The number formats that tensor cores read and write.

use crate::Result;
use crate::violation::named_enum;

named_enum! {
    /// The type of an operand, an accumulator or a scale, under its TVM name.
    Format {
        F32 = "float32",
        Tf32 = "tf32",
        F16 = "float16",
        Bf16 = "bfloat16",
        E4m3 = "float8_e4m3fn",
        E5m2 = "float8_e5m2",
        E8m0 = "float8_e8m0fnu",
        E2m3 = "float6_e2m3fn",
        E3m2 = "float6_e3m2fn",
        E2m1 = "float4_e2m1fn",
        S32 = "int32",
        S8 = "int8",
        U8 = "uint8",
    }
}

impl Format {
    /// Reads the type of A or B. TVM has no tf32 dtype, so `float32` stands for it as well.
    pub fn parse_operand(field: &str, name: &str) -> Result<Self> {
        Ok(match Self::parse(field, name)? {
            Self::F32 => Self::Tf32,
            format => format,
        })
    }

    /// The width of a value in memory, without padding.
    pub fn bits(self) -> i64 {
        match self {
            Self::F32 | Self::Tf32 | Self::S32 => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::E4m3 | Self::E5m2 | Self::E8m0 | Self::S8 | Self::U8 => 8,
            Self::E2m3 | Self::E3m2 => 6,
            Self::E2m1 => 4,
        }
    }
}
