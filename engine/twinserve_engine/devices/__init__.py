"""What differs between devices besides their kernels: memory, copies and waiting."""
