"""What any program needs: the device, other processes, error messages and safe writes."""
