//! Counters that kernels find at zero and leave at zero, so that no launch has to clear them.
//!
//! Kernels that may run at the same time must not share any. So each stream has its own, and so
//! has each stream of each capture, for as long as its graph lives. CUDA driver API, "CUDA User
//! Objects".

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Mutex;

use super::{Driver, SUCCESS, Stream};
use crate::boundary::Result;

pub const KEPT_COUNTERS: usize = 16384;
/// Nothing tells us that a stream has been destroyed, so only this many keep counters.
const MOST_STREAMS: usize = 256;
const NOT_CAPTURED: i32 = 0;
const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE_REFERENCES: u32 = 1;

/// The id of a stream, or of a capture. The driver never uses either again.
///
/// A stream may not be asked for its id during a capture, so its handle stands for it there.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Holder {
    capture: Option<u64>,
    stream: u64,
    ordinal: i32,
}

static KEPT: Mutex<BTreeMap<Holder, u64>> = Mutex::new(BTreeMap::new());
/// Those whose graphs are gone. The driver's thread adds to it, and must not wait for `KEPT`.
static ENDED: Mutex<Vec<Holder>> = Mutex::new(Vec::new());

// SAFETY, of every call below: each pointer is to a live local of the size that `cuda.h` asks for.
impl Driver {
    /// The address of the stream's `KEPT_COUNTERS`, unless it may keep none.
    pub fn kept_counters(&self, ordinal: i32, stream: Stream) -> Result<Option<u64>> {
        let (holder, graph) = self.holder(ordinal, stream)?;
        let mut kept = KEPT.lock().expect("no panic");
        if let Some(&address) = kept.get(&holder) {
            return Ok(Some(address));
        }
        let streams = kept.keys().take_while(|holder| holder.capture.is_none());
        if holder.capture.is_none() && streams.count() >= MOST_STREAMS {
            return Ok(None);
        }
        let address = match take_ended(ordinal).and_then(|ended| kept.remove(&ended)) {
            Some(address) => address,
            None => self.allocate_counters(ordinal)?,
        };
        self.clear(ordinal, stream, address, KEPT_COUNTERS)?;
        if holder.capture.is_some() {
            self.end_with(graph, holder)?;
        }
        kept.insert(holder, address);
        Ok(Some(address))
    }

    /// Who would hold counters for the stream now, and the graph that it is captured into.
    fn holder(&self, ordinal: i32, stream: Stream) -> Result<(Holder, *mut c_void)> {
        let (api, none) = (&self.api, null_mut());
        let (mut state, mut id, mut graph) = (0, 0, null_mut());
        let status = self.on_device(ordinal, || unsafe {
            (api.cuStreamGetCaptureInfo_v3)(
                stream, &mut state, &mut id, &mut graph, none, none, none,
            )
        })?;
        self.check("cuStreamGetCaptureInfo", status)?;
        let mut holder = Holder {
            capture: (state != NOT_CAPTURED).then_some(id),
            stream: stream as u64,
            ordinal,
        };
        if holder.capture.is_none() {
            let ask = || unsafe { (api.cuStreamGetId)(stream, &mut holder.stream) };
            self.check("cuStreamGetId", self.on_device(ordinal, ask)?)?;
        }
        Ok((holder, graph))
    }

    /// Sets `count` words to zero, in the order of the stream.
    pub fn clear(&self, ordinal: i32, stream: Stream, address: u64, count: usize) -> Result<()> {
        let clear = || unsafe { (self.api.cuMemsetD32Async)(address, 0, count, stream) };
        self.check("clearing counters", self.on_device(ordinal, clear)?)
    }

    fn allocate_counters(&self, ordinal: i32) -> Result<u64> {
        let mut address = 0;
        let allocate = || unsafe { (self.api.cuMemAlloc_v2)(&mut address, 4 * KEPT_COUNTERS) };
        self.check("allocating counters", self.on_device(ordinal, allocate)?)?;
        Ok(address)
    }

    /// Has the holder end once the graph, its executables and their launches are all gone.
    fn end_with(&self, graph: *mut c_void, holder: Holder) -> Result<()> {
        extern "C" fn end(holder: *mut c_void) {
            // SAFETY: it is the box below, and the driver calls this once.
            let holder = unsafe { Box::from_raw(holder.cast::<Holder>()) };
            ENDED.lock().expect("no panic").push(*holder);
        }
        let (api, mut object) = (&self.api, null_mut());
        let boxed = Box::into_raw(Box::new(holder)).cast();
        let status = self.on_device(holder.ordinal, || unsafe {
            let created = (api.cuUserObjectCreate)(&mut object, boxed, end, 1, NO_DESTRUCTOR_SYNC);
            match created {
                SUCCESS => (api.cuGraphRetainUserObject)(graph, object, 1, MOVE_REFERENCES),
                failure => failure,
            }
        })?;
        self.check("tying counters to a graph", status)
    }
}

fn take_ended(ordinal: i32) -> Option<Holder> {
    let mut ended = ENDED.lock().expect("no panic");
    let place = ended.iter().position(|holder| holder.ordinal == ordinal)?;
    Some(ended.swap_remove(place))
}
