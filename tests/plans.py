"""Plans for tests: plain ones to vary, and randomly drawn legal ones."""

import random

import tvm_tirx

PLAIN = {
    "tile_m": 128,
    "tile_n": 64,
    "tile_k": 64,
    "stages": 3,
    "swap": False,
    "split_k": 1,
    "cluster_m": 1,
    "cluster_n": 1,
    "cta_group": 1,
}
PAIR = {"cta_group": 2, "cluster_m": 2}
OPTIONS = {
    "width_24": {"tile_n": 24},
    "width_40_swapped": {"tile_n": 40, "swap": True},
    "width_56_multicast_b": {"tile_n": 56, "cluster_m": 2},
    "width_72_multicast_a": {"tile_n": 72, "cluster_n": 2},
    "two_consumers": {"tile_m": 256, "consumers": 2, "tile_k": 32},
    "three_consumers": {"tile_m": 384, "consumers": 3, "stages": 2},
    "ping_pong": {"consumers": 2, "ping_pong": True, "tile_n": 32},
    "cluster_of_four": {"cluster_m": 2, "cluster_n": 2, "scheduler": "persistent"},
    "order_and_hints": {"band": 2, "band_axis": "n", "eviction_a": "last", "eviction_b": "first"},
    "longest_first": {"longest": "first", "tile_n": 24},
    "longest_last_multicast": {"longest": "last", "cluster_m": 2, "scheduler": "persistent"},
    "bare_launch": {"prefetch_descriptors": False, "dependent_launch": False, "store_stages": 0},
    "split_k": {"split_k": 3, "tile_n": 72},
    "split_k_multicast_swapped": {"split_k": 2, "cluster_n": 2, "swap": True},
}


def draw_legal_plan(func, arch, seed):
    """Draw every field at random, until the planner has no objection."""
    rng = random.Random(seed)
    on_blackwell = arch != "sm_90a"
    while True:
        consumers, split_k = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 1, 2, 3, 4])
        ping_pong = consumers == 2 and split_k == 1 and rng.random() < 0.5
        rows = (128 if on_blackwell else 64) * (1 if ping_pong else consumers)
        schedulers = ["persistent", "one_shot"] + ["launch_control"] * on_blackwell
        plan = dict(
            tile_m=rows * rng.choice([1, 1, 2]),
            tile_n=8 * rng.randint(1, 32),
            tile_k=rng.choice([16, 32, 48, 64, 128]),
            stages=rng.randint(2, 5),
            consumers=consumers,
            ping_pong=ping_pong,
            swap=rng.random() < 0.4,
            cluster_m=rng.choice([1, 2, 2, 4]),
            cluster_n=rng.choice([1, 1, 2, 3]),
            cta_group=rng.choice([1, 2]) if on_blackwell else 1,
            accumulators=rng.randint(1, 3) if on_blackwell else 1,
            split_k=split_k,
            store_stages=rng.randint(0, 3),
            scheduler="one_shot" if split_k > 1 else rng.choice(schedulers),
            stream_k=rng.choice([0, 0, 1]),
            band=rng.randint(1, 4),
            band_axis=rng.choice("mn"),
            eviction_a=rng.choice(["normal", "first", "last"]),
            eviction_b=rng.choice(["normal", "first", "last"]),
            prefetch_descriptors=rng.random() < 0.5,
            dependent_launch=rng.random() < 0.5,
            prefetch_a=rng.randint(0, 3),
            prefetch_b=rng.randint(0, 3),
        )
        try:
            return tvm_tirx.candidate_plans(func.with_attr("tvm_tirx.plan", plan), arch, 1)[0]
        except tvm_tirx.ScheduleError:
            continue
