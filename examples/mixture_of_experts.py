"""Each token goes to its two best experts. The kernel gathers the tokens as it multiplies."""

import numpy as np
from running import check, random

from tvm_tirx import workloads

TOKENS, EXPERTS, CHOICES, N, K = 300, 8, 2, 256, 128

x, w, scores = random(TOKENS, K), random(EXPERTS, N, K), random(TOKENS, EXPERTS)
chosen = np.argsort(scores)[:, -CHOICES:].ravel()
order = np.argsort(chosen, kind="stable")
sizes = np.bincount(chosen, minlength=EXPERTS).astype("int32")
token_of_row = (order // CHOICES).astype("int32")

expected = np.einsum("rk,rnk->rn", x[token_of_row].astype("float64"), w[chosen[order]])

# `rows` only guides the choice of tiles. The kernel takes any number.
layer = workloads.expert_layer(EXPERTS, N, K, "float16", rows=TOKENS * CHOICES)
check(layer, [x, w, sizes, token_of_row], expected)
# The same product, of rows that are already in order.
check(workloads.grouped_matmul(EXPERTS, N, K, "float16"), [x[token_of_row], w, sizes], expected)
