//! The scratch memory that this thread's launchers hold.
//!
//! A launcher may call another, and may raise at any point. So each runs between `enter_launcher`
//! and `leave_launcher`, which frees whatever it has not released.

use std::cell::RefCell;
use std::ffi::c_void;

use crate::boundary::{Result, define};
use crate::scratch::Scratch;

#[derive(Default)]
pub struct Held {
    /// In the order of `acquire_scratch`.
    pub regions: Vec<Scratch>,
    pub aligned_copies: Vec<Scratch>,
}

thread_local! {
    static INNERMOST: RefCell<Held> = RefCell::default();
    static CALLERS: RefCell<Vec<Held>> = const { RefCell::new(Vec::new()) };
}

// Each function returns 0, since TVM's `call_packed` is typed int32.
pub fn register() -> tvm_ffi::Result<()> {
    define("enter_launcher", |_| {
        CALLERS.with_borrow_mut(|callers| callers.push(INNERMOST.take()));
        Ok(0)
    })?;
    define("leave_launcher", |args| {
        let has_raised = args.take::<i32>()? != 0;
        let held = INNERMOST.replace(CALLERS.with_borrow_mut(Vec::pop).unwrap_or_default());
        let freed = free(held.aligned_copies.into_iter().chain(held.regions));
        // The launcher's own error says more than that of a free.
        if has_raised { Ok(0) } else { freed }
    })?;
    define("acquire_scratch", |args| {
        if CALLERS.with_borrow(Vec::is_empty) {
            // A launcher that does not enter holds one region, so any other is of a failed call.
            let _ = free(with_held(|held| std::mem::take(&mut held.regions)));
        }
        Ok(hold(Scratch::new(args.take()?, args.take()?)?))
    })?;
    define("acquire_counters", |args| {
        let (device_id, count) = (args.take()?, args.take::<u32>()?);
        Ok(hold(Scratch::counters(device_id, count as usize)?))
    })?;
    define("release_scratch", |_| {
        free(with_held(|held| held.regions.pop()))
    })
}

fn hold(region: Scratch) -> *mut c_void {
    let address = region.address();
    with_held(|held| held.regions.push(region));
    address
}

/// Edits what the innermost launcher holds.
///
/// `edit` must free nothing, since a user's tensor may run any code when it is dropped.
pub fn with_held<T>(edit: impl FnOnce(&mut Held) -> T) -> T {
    INNERMOST.with_borrow_mut(edit)
}

/// Frees them all, and reports the first failure.
pub fn free(all: impl IntoIterator<Item = Scratch>) -> Result<i32> {
    let mut outcome = Ok(());
    for scratch in all {
        outcome = outcome.and(scratch.free());
    }
    outcome.map(|()| 0)
}
