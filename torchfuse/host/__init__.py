"""The host program: the steps that allocate, launch kernels, call ATen and free, in order."""
