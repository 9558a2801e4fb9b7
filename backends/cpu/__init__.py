"""The CPU back end: prints scheduled kernels as LLVM IR and runs a whole program in one native call."""
