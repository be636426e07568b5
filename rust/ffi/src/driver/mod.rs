//! The few calls that we make to the CUDA driver, which is loaded when the first is needed.

mod allocation_class;
mod counters;
mod memory;
mod partitions;

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use tirx_hardware::Violation;
use tirx_hardware::tensor_map::{Im2Col, MAP_BYTES, MAX_RANK, Tensor, TensorMap};
use tvm_ffi::{Error, RUNTIME_ERROR};

use crate::boundary::{Failure, Result};
use allocation_class::AllocationClasses;
pub use counters::KEPT_COUNTERS;
use memory::{CopyOfRows, PoolProperties};
pub use memory::{Rows, StreamMemory};
use partitions::Resource;

type Status = i32;
type Context = *mut c_void;
type Stream = *mut c_void;
type Pool = *mut c_void;

const SUCCESS: Status = 0;
const INVALID_VALUE: Status = 1;
const INVALID_CONTEXT: Status = 201;
const DEVICE_ATTRIBUTE_SM_COUNT: i32 = 16;
const DEVICE_ATTRIBUTE_COMPUTE_MAJOR: i32 = 75;
const DEVICE_ATTRIBUTE_COMPUTE_MINOR: i32 = 76;
const POINTER_ATTRIBUTE_DEVICE_ORDINAL: i32 = 9;

/// CUDA 13.0, whose NVRTC makes our machine code, and the first release of the driver to run it.
const OLDEST_CUDA: i32 = 13000;
const OLDEST_RELEASE: i32 = 580;

/// A `CUtensorMap`.
#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub struct EncodedMap([u8; MAP_BYTES]);

impl EncodedMap {
    pub const ZERO: Self = Self([0; MAP_BYTES]);
}

/// Declares `Api`, a table of the driver's functions, and how to fill it.
macro_rules! driver_api {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Api { $($name: unsafe extern "C" fn($($argument),*) -> Status,)* }

        impl Api {
            fn load(library: *mut c_void) -> Result<Self> {
                Ok(Self { $($name: {
                    type Signature = unsafe extern "C" fn($($argument),*) -> Status;
                    let address = required_symbol(library, stringify!($name))?;
                    // SAFETY: the signature is that of `cuda.h`.
                    unsafe { std::mem::transmute::<*mut c_void, Signature>(address) }
                },)* })
            }
        }
    };
}

driver_api! {
    cuInit(u32);
    cuDeviceGetCount(*mut i32);
    cuGetErrorName(Status, *mut *const c_char);
    cuDeviceGet(*mut i32, i32);
    cuDeviceGetAttribute(*mut i32, i32, i32);
    cuPointerGetAttribute(*mut i32, i32, u64);
    cuDevicePrimaryCtxRetain(*mut Context, i32);
    cuDevicePrimaryCtxRelease_v2(i32);
    cuCtxPushCurrent_v2(Context);
    cuCtxPopCurrent_v2(*mut Context);
    cuCtxGetDevice(*mut i32);
    cuThreadExchangeStreamCaptureMode(*mut i32);
    cuStreamIsCapturing(Stream, *mut i32);
    cuStreamGetId(Stream, *mut u64);
    cuStreamGetCaptureInfo_v3(
        Stream, *mut i32, *mut u64, *mut *mut c_void, *mut c_void, *mut c_void, *mut c_void
    );
    cuUserObjectCreate(*mut *mut c_void, *mut c_void, extern "C" fn(*mut c_void), u32, u32);
    cuGraphRetainUserObject(*mut c_void, *mut c_void, u32, u32);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemsetD32Async(u64, u32, usize, Stream);
    cuStreamGetGreenCtx(Stream, *mut Context);
    cuDeviceGetDevResource(i32, *mut Resource, i32);
    cuGreenCtxGetDevResource(Context, *mut Resource, i32);
    cuMemPoolCreate(*mut Pool, *const PoolProperties);
    cuMemPoolSetAttribute(Pool, i32, *const u64);
    cuMemAllocFromPoolAsync(*mut u64, usize, Pool, Stream);
    cuMemAllocAsync(*mut u64, usize, Stream);
    cuMemFreeAsync(u64, Stream);
    cuMemcpyDtoDAsync_v2(u64, u64, usize, Stream);
    cuMemcpy2DAsync_v2(*const CopyOfRows, Stream);
    cuTensorMapEncodeTiled(
        *mut EncodedMap, u32, u32, *mut c_void, *const u64, *const u64, *const u32, *const u32,
        u32, u32, u32, u32
    );
    cuTensorMapEncodeIm2col(
        *mut EncodedMap, u32, u32, *mut c_void, *const u64, *const u64, *const i32, *const i32,
        u32, u32, *const u32, u32, u32, u32, u32
    );
}

pub struct Driver {
    api: Api,
    classes: AllocationClasses,
}

// SAFETY, of every call below: each pointer is to a live local of the size that `cuda.h` asks for.
impl Driver {
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Driver> = OnceLock::new();
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        let driver = Self::load()?;
        Ok(DRIVER.get_or_init(|| driver))
    }

    fn load() -> Result<Self> {
        let library = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW) };
        if library.is_null() {
            return Err(runtime_error(
                "cannot load libcuda.so.1; running a kernel needs an NVIDIA driver",
            ));
        }
        check_version(library)?;
        let mut driver = Self {
            api: Api::load(library)?,
            classes: AllocationClasses::default(),
        };
        driver.check("cuInit", unsafe { (driver.api.cuInit)(0) })?;
        let mut count = 0;
        driver.check("cuDeviceGetCount", unsafe {
            (driver.api.cuDeviceGetCount)(&mut count)
        })?;
        driver.classes = AllocationClasses::find(&driver, library, count)?;
        Ok(driver)
    }

    /// Whether the thread's context, if it has one, is on the device.
    pub fn is_current(&self, ordinal: i32) -> Result<bool> {
        let mut current = 0;
        let status = unsafe { (self.api.cuCtxGetDevice)(&mut current) };
        Ok(status == SUCCESS && current == self.device(ordinal)?)
    }

    pub fn sm_count(&self, ordinal: i32) -> Result<i32> {
        self.attribute(ordinal, DEVICE_ATTRIBUTE_SM_COUNT)
    }

    pub fn compute_capability(&self, ordinal: i32) -> Result<i32> {
        let major = self.attribute(ordinal, DEVICE_ATTRIBUTE_COMPUTE_MAJOR)?;
        Ok(major * 10 + self.attribute(ordinal, DEVICE_ATTRIBUTE_COMPUTE_MINOR)?)
    }

    fn attribute(&self, ordinal: i32, attribute: i32) -> Result<i32> {
        let (device, mut value) = (self.device(ordinal)?, 0);
        let status = unsafe { (self.api.cuDeviceGetAttribute)(&mut value, attribute, device) };
        self.check("cuDeviceGetAttribute", status)?;
        Ok(value)
    }

    /// Has the driver encode a map. The arguments are narrowed, so they must have been validated.
    pub fn encode_tiled(
        &self,
        map: &TensorMap,
        tensor: &Tensor<i64>,
        tile: &[i64],
    ) -> Result<EncodedMap> {
        let name = "cuTensorMapEncodeTiled";
        self.encode(name, map, tensor, false, |encoded| unsafe {
            (self.api.cuTensorMapEncodeTiled)(
                encoded,
                map.data_type as u32,
                map.rank as u32,
                tensor.address as *mut c_void,
                array(tensor.dims, |dim| dim as u64).as_ptr(),
                array(tensor.strides, |stride| stride as u64).as_ptr(),
                array(tile, |extent| extent as u32).as_ptr(),
                array(tensor.element_strides, |step| step as u32).as_ptr(),
                map.interleave as u32,
                map.swizzle as u32,
                map.l2_promotion as u32,
                map.fill as u32,
            )
        })
    }

    /// Has the driver encode a map. The arguments are narrowed, so they must have been validated.
    pub fn encode_im2col(
        &self,
        map: &TensorMap,
        tensor: &Tensor<i64>,
        im2col: &Im2Col,
    ) -> Result<EncodedMap> {
        let name = "cuTensorMapEncodeIm2col";
        self.encode(name, map, tensor, true, |encoded| unsafe {
            (self.api.cuTensorMapEncodeIm2col)(
                encoded,
                map.data_type as u32,
                map.rank as u32,
                tensor.address as *mut c_void,
                array(tensor.dims, |dim| dim as u64).as_ptr(),
                array(tensor.strides, |stride| stride as u64).as_ptr(),
                array(im2col.lower_corner, |offset| offset as i32).as_ptr(),
                array(im2col.upper_corner, |offset| offset as i32).as_ptr(),
                im2col.channels_per_pixel as u32,
                im2col.pixels_per_column as u32,
                array(tensor.element_strides, |step| step as u32).as_ptr(),
                map.interleave as u32,
                map.swizzle as u32,
                map.l2_promotion as u32,
                map.fill as u32,
            )
        })
    }

    fn encode(
        &self,
        name: &str,
        map: &TensorMap,
        tensor: &Tensor<i64>,
        is_im2col: bool,
        encode: impl Fn(&mut EncodedMap) -> Status,
    ) -> Result<EncodedMap> {
        let call = |encoded: &mut EncodedMap| match encode(encoded) {
            SUCCESS => self
                .classes
                .fit(encoded, map.footprint_bytes(tensor), is_im2col),
            failure => failure,
        };
        let mut encoded = EncodedMap::ZERO;
        let mut status = call(&mut encoded);
        if status == INVALID_CONTEXT {
            status = self.in_context_of(tensor.address as u64, || call(&mut encoded))?;
        }
        if status == INVALID_VALUE {
            return Err(Failure::Rule(Violation {
                seen: format!("{map:?}, {tensor:?}"),
                rule: format!("{name} refused this map"),
                remedy: "check that this GPU has the memory, the type and the swizzle".into(),
            }));
        }
        self.check(name, status)?;
        Ok(encoded)
    }

    /// Runs `call` in the primary context of the device that owns `address`, for a thread that has
    /// no context yet. The thread is left as it was.
    #[cold]
    fn in_context_of(&self, address: u64, call: impl FnOnce() -> Status) -> Result<Status> {
        let (api, mut ordinal) = (&self.api, 0);
        let status = unsafe {
            (api.cuPointerGetAttribute)(&mut ordinal, POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
        };
        self.check("cuPointerGetAttribute", status)?;
        self.in_primary_context(ordinal, call)
    }

    #[cold]
    fn in_primary_context(&self, ordinal: i32, call: impl FnOnce() -> Status) -> Result<Status> {
        let (api, device, mut context) = (&self.api, self.device(ordinal)?, null_mut());
        self.check("cuDevicePrimaryCtxRetain", unsafe {
            (api.cuDevicePrimaryCtxRetain)(&mut context, device)
        })?;
        let mut status = unsafe { (api.cuCtxPushCurrent_v2)(context) };
        if status == SUCCESS {
            status = call();
            unsafe { (api.cuCtxPopCurrent_v2)(&mut context) };
        }
        unsafe { (api.cuDevicePrimaryCtxRelease_v2)(device) };
        Ok(status)
    }

    fn device(&self, ordinal: i32) -> Result<i32> {
        let mut device = 0;
        self.check("cuDeviceGet", unsafe {
            (self.api.cuDeviceGet)(&mut device, ordinal)
        })?;
        Ok(device)
    }

    fn check(&self, call: &str, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        let mut name = null();
        unsafe { (self.api.cuGetErrorName)(status, &mut name) };
        let name = if name.is_null() {
            c"an unknown error"
        } else {
            unsafe { CStr::from_ptr(name) }
        };
        Err(runtime_error(&format!(
            "{call} failed with {} ({status})",
            name.to_string_lossy()
        )))
    }
}

fn check_version(library: *mut c_void) -> Result<()> {
    type GetVersion = unsafe extern "C" fn(*mut i32) -> Status;
    let (address, mut version) = (required_symbol(library, "cuDriverGetVersion")?, 0);
    // SAFETY: the signature is that of `cuda.h`. It fails only for a null pointer.
    unsafe { std::mem::transmute::<*mut c_void, GetVersion>(address)(&mut version) };
    if version < OLDEST_CUDA {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(too_old(&format!("is for CUDA {major}.{minor}")));
    }
    Ok(())
}

fn symbol(library: *mut c_void, name: &str) -> Option<*mut c_void> {
    let terminated = CString::new(name).expect("an identifier has no NUL");
    // SAFETY: the library is open, and is never closed.
    let address = unsafe { libc::dlsym(library, terminated.as_ptr()) };
    (!address.is_null()).then_some(address)
}

fn required_symbol(library: *mut c_void, name: &str) -> Result<*mut c_void> {
    symbol(library, name).ok_or_else(|| too_old(&format!("lacks {name}")))
}

fn too_old(seen: &str) -> Failure {
    runtime_error(&format!(
        "the NVIDIA driver {seen}, and our kernels need CUDA {}; install release \
         {OLDEST_RELEASE} or later",
        OLDEST_CUDA / 1000
    ))
}

fn array<T: Default>(sizes: &[i64], narrow: impl Fn(i64) -> T) -> [T; MAX_RANK] {
    std::array::from_fn(|axis| {
        sizes
            .get(axis)
            .map_or_else(T::default, |&size| narrow(size))
    })
}

fn runtime_error(message: &str) -> Failure {
    Error::new(RUNTIME_ERROR, message, "").into()
}
