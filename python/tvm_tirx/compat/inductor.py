"""The private names of Dynamo's, AOTAutograd's and Inductor's that our backend uses."""

import torch

try:
    from torch._functorch import config as aot_config
    from torch._guards import detect_fake_mode
    from torch._inductor import config, list_mode_options
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.config import joint_custom_post_pass, post_grad_custom_pre_pass
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch._inductor.fx_passes.post_grad import remove_noop_ops
    from torch._inductor.pattern_matcher import stable_topological_sort
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis
except ImportError as error:
    raise ImportError(
        f'backend="tvm_tirx" needs PyTorch 2.11, but {torch.__version__} lacks a part: {error}'
    ) from error
