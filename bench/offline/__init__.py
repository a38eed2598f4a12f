"""Running the GPU stages on a host that has torch but can install nothing."""
