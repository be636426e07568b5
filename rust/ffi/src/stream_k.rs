//! How stream-K divides the last wave of tiles. Launchers and the cost model both ask here.
//!
//! The method is that of Osama et al., "Stream-K" (arXiv 2301.03598).

use crate::boundary::define;

pub fn register() -> tvm_ffi::Result<()> {
    define("streaming_clusters", |args| {
        let (tiles, steps) = (args.take()?, args.take()?);
        Ok(streaming_clusters(tiles, steps, args.take()?, args.take()?))
    })
}

/// How many of the `resident` clusters share the last wave's `tiles`, in equal runs of steps.
///
/// It is 0 unless that saves `least_gain` steps. Otherwise it is more than `tiles`, and no run is
/// empty. A whole number of clusters for each tile is preferred: each then has one piece, and
/// neighbouring tiles read their common operands at the same time.
fn streaming_clusters(tiles: i64, steps: i64, resident: i64, least_gain: i64) -> i64 {
    // A kernel multiplies a place among all the steps by a number of clusters, in 32 bits.
    let fits = steps.saturating_mul(resident * resident) <= i32::MAX.into();
    if tiles.min(steps).min(least_gain) <= 0 || !fits {
        return 0;
    }
    let run = |clusters: i64| (tiles * steps + clusters - 1) / clusters;
    // Halving a run that is shorter than this would save less than its combine costs.
    let most = tiles * steps / ((least_gain + 1) / 2);
    let even = resident.min(most) / tiles * tiles;
    let choices = [(even, least_gain), (resident, 3 * least_gain)];
    choices
        .into_iter()
        .filter(|&(clusters, _)| tiles < clusters && clusters <= most)
        .map(|(clusters, cost)| (run(clusters) + cost, clusters))
        .filter(|&(time, _)| time <= steps)
        .min()
        .map_or(0, |(_, clusters)| clusters)
}
