"""Fits the cost model's rates and delays to timings of many plans on the GPU at hand."""
