"""The Relax pipeline `tvm_tirx`, for CUDA and llvm. `passes` lists its steps.

It builds every PrimFunc with our TIR pipeline and links it in, whichever TIR pipeline follows.
"""
