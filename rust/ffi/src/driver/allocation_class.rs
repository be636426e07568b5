//! Keeps TMA within a small tensor's memory.
//!
//! For a box that leaves its tensor, a map of the large allocation class lets TMA touch any of the
//! 128 KiB after the tensor's start, which faults if they are not mapped. The driver gives that
//! class to some strided tensors that span less (known issues of release 595.71.05).

use std::ffi::c_void;
use std::ops::RangeInclusive;
use std::ptr::null_mut;

use super::{DEVICE_ATTRIBUTE_COMPUTE_MAJOR, Driver, EncodedMap, SUCCESS, Status, symbol};
use crate::boundary::Result;

const CLASS_SMALL: i32 = 1;
const DEVICE_ATTRIBUTE_LARGE_TENSOR_MIN_SIZE: i32 = 160;

// What those notes give for Blackwell, until the driver can be asked.
const BLACKWELL_MAJORS: RangeInclusive<i32> = 10..=12;
const WINDOW_BYTES: i64 = 128 * 1024;
const LARGE_BIT: usize = 85;

/// `cuTensorMapSetAllocationClass`, which came with CUDA 13.5.
type SetClass = unsafe extern "C" fn(*mut EncodedMap, i32, *mut i32) -> Status;

#[derive(Default)]
pub struct AllocationClasses {
    set_class: Option<SetClass>,
    window_bytes: i64,
    has_blackwell: bool,
}

impl AllocationClasses {
    pub fn find(driver: &Driver, library: *mut c_void, devices: i32) -> Result<Self> {
        // SAFETY: the signature is that of `cuda.h`.
        let set_class = symbol(library, "cuTensorMapSetAllocationClass")
            .map(|address| unsafe { std::mem::transmute::<*mut c_void, SetClass>(address) });
        let (mut window_bytes, mut has_blackwell) = (WINDOW_BYTES, false);
        for ordinal in 0..devices {
            let major = driver.attribute(ordinal, DEVICE_ATTRIBUTE_COMPUTE_MAJOR)?;
            has_blackwell |= BLACKWELL_MAJORS.contains(&major);
            if set_class.is_some() {
                let needed = driver.attribute(ordinal, DEVICE_ATTRIBUTE_LARGE_TENSOR_MIN_SIZE)?;
                window_bytes = window_bytes.max(needed.into());
            }
        }
        Ok(Self {
            set_class,
            window_bytes,
            has_blackwell,
        })
    }

    /// Gives the small class to the map of a tensor that does not span the large one's window.
    pub fn fit(&self, map: &mut EncodedMap, span_bytes: i64, is_im2col: bool) -> Status {
        if span_bytes >= self.window_bytes {
            return SUCCESS;
        }
        if let Some(set_class) = self.set_class {
            // SAFETY: the map has been encoded, and the last argument is optional.
            return unsafe { set_class(map, CLASS_SMALL, null_mut()) };
        }
        // For im2col maps, NVIDIA's CUTLASS clears the bit on Hopper as well.
        if self.has_blackwell || is_im2col {
            map.0[LARGE_BIT / 8] &= !(1 << (LARGE_BIT % 8));
        }
        SUCCESS
    }
}
