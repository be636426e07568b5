//! How stream-K divides the last wave of tiles. Launchers and the cost model both ask here.
//!
//! Osama et al., "Stream-K" (arXiv 2301.03598), cut the tiles' loops into equal runs. Neighbouring
//! tiles then read their common operands at different times, and each from DRAM. Here every tile
//! is cut at the same steps: into equal runs for its own clusters, and a tail. The clusters that
//! are left over each take several tails.

use crate::boundary::define;

pub fn register() -> tvm_ffi::Result<()> {
    define("streaming_clusters", |args| {
        let (tiles, steps) = (args.take()?, args.take()?);
        Ok(divide(tiles, steps, args.take()?, args.take()?).clusters)
    })?;
    define("tail_steps", |args| {
        let (tiles, steps) = (args.take()?, args.take()?);
        Ok(divide(tiles, steps, args.take()?, args.take()?).tail)
    })
}

#[derive(Default)]
struct Division {
    /// A whole number for each tile, and then those that take the tails. Zero divides nothing.
    clusters: i64,
    /// The steps of each tile's tail, if there are clusters for tails.
    tail: i64,
}

/// Shares the last wave's `tiles` among the `resident` clusters, if that saves `least_gain` steps.
fn divide(tiles: i64, steps: i64, resident: i64, least_gain: i64) -> Division {
    // A kernel multiplies a number of steps by one of clusters, in 32 bits.
    let fits = steps.saturating_mul(resident) <= i32::MAX.into();
    if tiles.min(steps).min(least_gain) <= 0 || tiles >= resident || !fits {
        return Division::default();
    }
    // A cluster takes about this long to send a piece's sums, so no piece is shorter.
    let sending = (least_gain + 1) / 2;
    let runs = (resident / tiles).min(steps / sending).max(1);
    let mut division = Division {
        clusters: runs * tiles,
        tail: 0,
    };
    if let spare @ 1.. = (resident - division.clusters).min(tiles - 1) {
        let turns = ceil_div(tiles, spare);
        let tail = (steps - runs * (turns - 1) * sending) / (runs * turns + 1);
        if tail >= runs * sending && steps - tail >= runs {
            division.clusters += ceil_div(tiles, turns);
            division.tail = tail;
        }
    }
    if steps - ceil_div(steps - division.tail, runs) < least_gain {
        return Division::default();
    }
    division
}

fn ceil_div(a: i64, b: i64) -> i64 {
    (a + b - 1) / b
}
