//! Device memory that a kernel needs for one launch, from the user's allocator or from the driver.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::RwLock;

use tvm_ffi::collections::tensor::Tensor;
use tvm_ffi::{DLDevice, DLDeviceType, Error, Function, VALUE_ERROR, current_stream};

use crate::boundary::{Result, convert, define};
use crate::driver::{Driver, KEPT_COUNTERS, StreamMemory};
use crate::tensors::start_of;

const ALIGNMENT_BYTES: i64 = 128;

#[must_use = "it must be freed"]
pub enum Scratch {
    Users(Tensor),
    Drivers(StreamMemory),
    /// Memory that outlives the launch, or none at all.
    Kept(*mut c_void),
}

struct Allocator(Function);

// SAFETY: tvm-ffi counts references atomically, and a Python callback takes the GIL for itself.
unsafe impl Send for Allocator {}
unsafe impl Sync for Allocator {}

static ALLOCATOR: RwLock<Option<Allocator>> = RwLock::new(None);

pub fn register() -> tvm_ffi::Result<()> {
    define("set_allocator", |args| {
        let allocator = args.take::<Option<Function>>()?.map(Allocator);
        // The old one is dropped after the lock, since that may wait for the GIL.
        let old = std::mem::replace(&mut *ALLOCATOR.write().expect("no panic"), allocator);
        drop(old);
        Ok(())
    })
}

impl Scratch {
    pub fn new(device_id: i32, size_bytes: i64) -> Result<Self> {
        if size_bytes == 0 {
            return Ok(Self::Kept(null_mut()));
        }
        let device = DLDevice::new(DLDeviceType::kDLCUDA, device_id);
        let (stream, size_bytes) = (current_stream(&device), size_bytes.max(ALIGNMENT_BYTES));
        let allocator = ALLOCATOR
            .read()
            .expect("no panic")
            .as_ref()
            .map(|user| user.0.clone());
        Ok(match allocator {
            Some(allocate) => {
                let given = allocate.call_tuple((size_bytes, ALIGNMENT_BYTES, stream as i64))?;
                Self::Users(checked(convert((&given).into()).ok(), device, size_bytes)?)
            }
            None => Self::Drivers(Driver::get()?.allocate(device_id, stream, size_bytes)?),
        })
    }

    /// Words that are zero, and that the launch must leave so.
    pub fn counters(device_id: i32, count: usize) -> Result<Self> {
        if count == 0 {
            return Self::new(device_id, 0);
        }
        let stream = current_stream(&DLDevice::new(DLDeviceType::kDLCUDA, device_id));
        let driver = Driver::get()?;
        if count <= KEPT_COUNTERS
            && let Some(address) = driver.kept_counters(device_id, stream)?
        {
            return Ok(Self::Kept(address as *mut c_void));
        }
        let fresh = Self::new(device_id, 4 * count as i64)?;
        match driver.clear(device_id, stream, fresh.address() as u64, count) {
            Ok(()) => Ok(fresh),
            Err(failure) => fresh.free().and(Err(failure)),
        }
    }

    pub fn address(&self) -> *mut c_void {
        match self {
            Self::Users(tensor) => start_of(tensor),
            Self::Drivers(memory) => memory.address(),
            Self::Kept(address) => *address,
        }
    }

    /// Frees the memory in stream order, so work that is already queued may still use it.
    pub fn free(self) -> Result<()> {
        match self {
            Self::Users(_) | Self::Kept(_) => Ok(()),
            Self::Drivers(memory) => memory.free(),
        }
    }
}

fn checked(given: Option<Tensor>, device: DLDevice, size_bytes: i64) -> Result<Tensor> {
    let refuse = |seen: String| {
        let message = format!(
            "the allocator must return a contiguous tensor of {size_bytes} bytes on CUDA device \
             {}, at a multiple of {ALIGNMENT_BYTES} bytes, but {seen}",
            device.device_id
        );
        Err(Error::new(VALUE_ERROR, &message, "").into())
    };
    let Some(tensor) = given else {
        return refuse("it returned no DLPack tensor".into());
    };
    let (dtype, place, address) = (tensor.dtype(), tensor.device(), start_of(&tensor));
    let bytes = tensor.numel() as i64 * i64::from(dtype.bits) * i64::from(dtype.lanes) / 8;
    if bytes < size_bytes || !tensor.is_contiguous() {
        return refuse(format!(
            "it returned {bytes} bytes, with strides {:?}",
            tensor.strides()
        ));
    }
    if address as i64 % ALIGNMENT_BYTES != 0 {
        return refuse(format!("it returned one at {address:?}"));
    }
    if (place.device_type, place.device_id) != (device.device_type, device.device_id) {
        return refuse(format!(
            "it returned one on {:?} {}",
            place.device_type, place.device_id
        ));
    }
    Ok(tensor)
}
