"""`tilewright bench`: the kernels beside their peers and the hardware's limits."""
