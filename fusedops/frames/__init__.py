"""What the kernels are built on: strips and rows for stencils, tiles for channels x pixels, and sums."""
