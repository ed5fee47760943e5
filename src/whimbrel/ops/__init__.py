"""The kernels: one op interface, with a backend for each kind of device."""
